# Our own recipe, chosen on RefCOCO's validation split with labels: MLE+MRT for CIDEr and a listener, on a speaker that
# sees its neighbours at every step. make train-best trains the two runs under `stages` first. For the decoders that
# suit it, see docs/results.md. It has not been tuned for photos, where wider layers may pay.
strategy:
  class_path: refgen.strategies.MinimumRisk
  init_args:
    alpha: 0.8
    candidates: 10
    reward: cider+0.5*listener
speaker:
  embedding_size: 256
  hidden_size: 256
  location_difference: true
  location_rank: true
  every_step: true
optimizer:
  lr: 4.0e-4
  decay: 0.5
  decay_every: 1
trainer:
  max_epochs: 2
stages:
  mle:
    optimizer: {lr: 2.0e-3, decay: 0.8, decay_every: 1}
    trainer: {max_epochs: 8}
  listener:
    speaker: {embedding_size: 256, hidden_size: 256}
    trainer: {max_epochs: 2}
