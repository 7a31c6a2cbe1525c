# MLE + self-critical training (Eq. 7), from an MLE run given as --init_from. --strategy.alpha 1 is pure SCST.
strategy:
  class_path: refgen.strategies.SelfCritical
  init_args:
    alpha: 0.9
    baseline: sample
    reward: cider
    search: sampling
    token_loss: cross_entropy
optimizer:
  lr: 5.0e-5
trainer:
  max_epochs: 10
validation:
  patience: 3
