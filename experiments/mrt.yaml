# MLE + minimum risk (Eq. 8), from an MLE run given as --init_from. --strategy.alpha 1 is pure MRT.
strategy:
  class_path: refgen.strategies.MinimumRisk
  init_args:
    alpha: 0.9
    candidates: 5  # the paper uses 8 on RefCOCO+
    reward: cider
    search: sampling
    token_loss: cross_entropy
optimizer:
  lr: 5.0e-5
trainer:
  max_epochs: 10
validation:
  patience: 3
speakers:
  transformer:
    optimizer: {lr: 2.0e-4, beta2: 0.98, warmup_steps: 0.05, cosine: true}
    trainer: {max_epochs: 3}
  pretrained:
    strategy:
      init_args: {search: beam}
    optimizer: {lr: 4.0e-4, beta2: 0.98, warmup_steps: 0.05, cosine: true}
    trainer: {max_epochs: 1}
