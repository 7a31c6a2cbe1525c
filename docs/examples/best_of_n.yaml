plugins: [best_of_n.py]
strategy:
  class_path: best_of_n.BestOfN
  init_args:
    n: 8
    alpha: 0.5
optimizer:
  lr: 5.0e-5
trainer:
  max_epochs: 3
