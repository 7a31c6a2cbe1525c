name: soft-sharpness
description: Soft targets by partial softmax, over its sharpness λ and its number of words K.
project: refgen
program: refgen
method: grid
metric:
  name: val/cider
  goal: maximize
parameters:
  strategy.token_loss.matrix.sharpness:
    values: [10, 20, 30, 50]
  strategy.token_loss.matrix.k:
    values: [3, 5, 10]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - trial
  - soft-targets
  - --wandb.group=soft-sharpness
  - --point
  - ${args}
