title: The methods of Table 3, each at two learning rates
data: [refcoco, refcoco+]
splits: [val]
scores: [cider, vocabulary, matched_vocabulary]
x: rate
notes:
  - The lower rate is the paper's and the LSTM's default, so table3 shares those runs.
rows:
  mle: {label: MLE, train: mle}
  mle-continued: {series: MLE continued, x: 5.0e-5, train: continued --optimizer.lr 5e-5, from: mle}
  mle-continued-fast: {series: MLE continued, x: 2.0e-4, train: continued --optimizer.lr 2e-4, from: mle}
  scst: {series: SCST, x: 5.0e-5, train: scst --strategy.alpha 1 --optimizer.lr 5e-5, from: mle}
  scst-fast: {series: SCST, x: 2.0e-4, train: scst --strategy.alpha 1 --optimizer.lr 2e-4, from: mle}
  mrt:
    series: MRT
    x: 5.0e-5
    train: mrt --strategy.alpha 1 --optimizer.lr 5e-5
    from: mle
    flags_for: &eight {refcoco+: --strategy.candidates 8}
  mrt-fast:
    series: MRT
    x: 2.0e-4
    train: mrt --strategy.alpha 1 --optimizer.lr 2e-4
    from: mle
    flags_for: *eight
  mle-scst: {series: MLE+SCST, x: 5.0e-5, train: scst --optimizer.lr 5e-5, from: mle}
  mle-scst-fast: {series: MLE+SCST, x: 2.0e-4, train: scst --optimizer.lr 2e-4, from: mle}
  mle-mrt:
    series: MLE+MRT
    x: 5.0e-5
    train: mrt --optimizer.lr 5e-5
    from: mle
    flags_for: *eight
  mle-mrt-fast:
    series: MLE+MRT
    x: 2.0e-4
    train: mrt --optimizer.lr 2e-4
    from: mle
    flags_for: *eight
  grpo: {series: GRPO, x: 5.0e-5, train: grpo --optimizer.lr 5e-5, from: mle}
  grpo-fast: {series: GRPO, x: 2.0e-4, train: grpo --optimizer.lr 2e-4, from: mle}
  rloo: {series: RLOO, x: 5.0e-5, train: rloo --optimizer.lr 5e-5, from: mle}
  rloo-fast: {series: RLOO, x: 2.0e-4, train: rloo --optimizer.lr 2e-4, from: mle}
  dpo: {series: DPO, x: 5.0e-5, train: dpo --optimizer.lr 5e-5, from: mle}
  dpo-fast: {series: DPO, x: 2.0e-4, train: dpo --optimizer.lr 2e-4, from: mle}
