# Cross entropy mixed with a distance between word vectors (Bass et al. 2018, section 3). To refine a trained model:
#   --init_from RUN --strategy.token_loss.weight 1 --optimizer.lr 5e-5 --optimizer.decay 1
strategy:
  class_path: refgen.strategies.MLE
  init_args:
    token_loss:
      class_path: refgen.losses.WordDistance
      init_args:
        distance: wed  # or wcd, wmd
        embedding: expected  # or gumbel
        weight: 0.5
        vectors: word2vec  # trained on the training expressions; or a file, a name from gensim, or encoder:MODEL
optimizer:
  lr: 5.0e-4
  decay: 0.8
  decay_every: 3
trainer:
  max_epochs: 30
validation:
  patience: 5
