title: Sequence training of a pretrained speaker, at two learning rates
splits: [val]
scores: [cider, asl, vocabulary]
x: rate
notes:
  - Each row below MLE continues that model for one epoch.
rows:
  mle: {label: MLE, train: vlm}
  mle-mrt: {series: MLE+MRT, x: 1.0e-4, train: mrt --optimizer.lr 1e-4, from: mle}
  rloo: {series: RLOO, x: 1.0e-4, train: rloo --optimizer.lr 1e-4, from: mle}
  rloo-fast: {series: RLOO, x: 4.0e-4, train: rloo --optimizer.lr 4e-4, from: mle}
  mle-mrt-fast: {series: MLE+MRT, x: 4.0e-4, train: mrt --optimizer.lr 4e-4, from: mle}
