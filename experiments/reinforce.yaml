# Plain REINFORCE (Eq. 3), from an MLE run given as --init_from.
strategy:
  class_path: refgen.strategies.Reinforce
  init_args:
    alpha: 1.0
    baseline: none
    reward: cider
    search: sampling
    token_loss: cross_entropy
optimizer:
  lr: 5.0e-5
trainer:
  max_epochs: 10
validation:
  patience: 3
