# The listener of Yu et al. (2017) alone: a judge for --listener, a reranker for --rerank, or a reward.
strategy:
  class_path: refgen.strategies.Listening
data:
  batch_size: 32
speaker:
  visual_difference: true
  location_difference: true
  learned_scale: 20
  visual_dropout: 0.25
optimizer:
  lr: 4.0e-4
  visual_lr: 4.0e-5
  beta1: 0.8
  tenfold_steps: 8000
trainer:
  max_epochs: 20
validation:
  patience: 5
