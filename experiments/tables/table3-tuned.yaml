base: table3
title: "Table 3, with each method at its tuned rate"
notes:
  - The paper does not say whether its values are against the original references or the extended ones.
  - Each rate was chosen from the two of the table rates, by the validation CIDEr of one LSTM on RefCOCO's labels.
rows:
  mle-continued: {train: continued --optimizer.lr 5e-5}
  scst: {train: scst --strategy.alpha 1 --optimizer.lr 2e-4, folder: scst-fast}
  mrt: {train: mrt --strategy.alpha 1 --optimizer.lr 2e-4, folder: mrt-fast}
  mle-scst: {train: scst --optimizer.lr 2e-4, folder: mle-scst-fast}
  mle-mrt: {train: mrt --optimizer.lr 5e-5}
  grpo: {train: grpo --optimizer.lr 5e-5}
  rloo: {train: rloo --optimizer.lr 2e-4, folder: rloo-fast}
  dpo: {train: dpo --optimizer.lr 2e-4, folder: dpo-fast}
