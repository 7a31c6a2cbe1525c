# MLE against soft targets (Bass et al. 2018, section 4). See a matrix's rows first, with refgen targets.
strategy:
  class_path: refgen.strategies.MLE
  init_args:
    token_loss:
      class_path: refgen.losses.SoftTargets
      init_args:
        matrix: partial_softmax  # or softmax, neighbours, wordnet, synonyms, antonyms
        vectors: word2vec  # trained on the training expressions; or a file, a name from gensim, or encoder:MODEL
optimizer:
  lr: 5.0e-4
  decay: 0.8
  decay_every: 3
trainer:
  max_epochs: 30
validation:
  patience: 5
