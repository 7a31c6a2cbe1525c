name: alpha-mrt
description: The weight α of minimum risk in its mix with MLE (Panagiaris et al. 2020, Figure 1).
project: refgen
program: refgen
method: grid
metric:
  name: val/cider
  goal: maximize
parameters:
  strategy.alpha:
    values: [0.1, 0.3, 0.5, 0.7, 0.9, 1]
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - trial
  - mrt
  - --wandb.group=alpha-mrt
  - --point
  - ${args}
