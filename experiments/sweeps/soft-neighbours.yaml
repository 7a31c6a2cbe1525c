name: soft-neighbours
description: Soft targets with equal mass on up to K nearest words, over K and the similarity threshold.
project: refgen
program: refgen
method: grid
metric:
  name: val/cider
  goal: maximize
parameters:
  strategy.token_loss.matrix.k:
    values: [2, 3, 5]
  strategy.token_loss.matrix.threshold:
    values: [0.6, 0.7, 0.8, 0.9]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - trial
  - soft-targets
  - --strategy.token_loss.matrix=neighbours
  - --wandb.group=soft-neighbours
  - --point
  - ${args}
