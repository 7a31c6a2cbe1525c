# More MLE with the steps and rates of mrt, from an MLE run given as --init_from. It shows what more training alone gains.
strategy:
  class_path: refgen.strategies.ContinuedMLE
  init_args:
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
    optimizer: {lr: 4.0e-4, beta2: 0.98, warmup_steps: 0.05, cosine: true}
    trainer: {max_epochs: 1}
