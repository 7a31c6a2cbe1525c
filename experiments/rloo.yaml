# REINFORCE with a leave-one-out baseline (Ahmadian et al. 2024), from an MLE run given as --init_from.
strategy:
  class_path: refgen.strategies.Reinforce
  init_args:
    alpha: 1.0
    baseline: mean
    samples: 8
    kl: 0.05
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
  pretrained:
    optimizer: {lr: 4.0e-4, beta2: 0.98, warmup_steps: 0.05, cosine: true}
    trainer: {max_epochs: 1}
