name: candidates
description: The size of pure MRT's candidate set (Panagiaris et al. 2020, Figure 2).
project: refgen
program: refgen
method: grid
metric:
  name: val/cider
  goal: maximize
parameters:
  strategy.candidates:
    values: [2, 3, 5, 8, 12, 16]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - trial
  - mrt
  - --strategy.alpha=1
  - --wandb.group=candidates
  - --point
  - ${args}
