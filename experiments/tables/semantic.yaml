title: "Table 1 of the semantic paper: soft targets"
paper: Bass, Jhaveri and Norman (2018)
splits: [testA, testB]
scores: [cider, meteor]
decoding: {beam: 3, rerank: true}
notes:
  - The paper names no data set, split or backbone, so compare the order of its rows and not their values.
  - The picked synonyms and antonyms are refgen's model-labelled lists, since the paper's are not published.
rows:
  slr: {label: Speaker-listener-reinforcer, train: slr}
  slr-synonyms:
    label: Picked synonyms
    train: slr --strategy.token_loss soft_targets --strategy.token_loss.matrix synonyms
  slr-wordnet:
    label: WordNet synonyms
    train: slr --strategy.token_loss soft_targets --strategy.token_loss.matrix wordnet
  slr-partial-softmax:
    label: Partial softmax
    train: slr --strategy.token_loss soft_targets --strategy.token_loss.matrix partial_softmax
  slr-neighbours:
    label: Nearest neighbours
    train: slr --strategy.token_loss soft_targets --strategy.token_loss.matrix neighbours
  slr-antonyms:
    label: Picked antonyms
    train: slr --strategy.token_loss soft_targets --strategy.token_loss.matrix antonyms
published:
  any:
    slr: [1.064, 0.236]
    slr-synonyms: [1.029, 0.235]
    slr-wordnet: [0.49, 0.203]
    slr-partial-softmax: [1.085, 0.236]
    slr-neighbours: [1.056, 0.234]
    slr-antonyms: [0.052, 0.014]
claims:
  - says: Partial softmax is the best matrix
    score: cider
    higher: slr-partial-softmax
    than: [slr-synonyms, slr-wordnet, slr-neighbours, slr-antonyms]
  - says: Partial softmax beats cross entropy (the paper itself suspects noise)
    score: cider
    higher: slr-partial-softmax
    than: slr
  - {says: Picked synonyms are worse than cross entropy, score: cider, higher: slr, than: slr-synonyms}
  - {says: Nearest neighbours are worse than cross entropy, score: cider, higher: slr, than: slr-neighbours}
  - {says: WordNet synonyms are worse than cross entropy, score: cider, higher: slr, than: slr-wordnet}
  - {says: Antonyms are worse than cross entropy, score: cider, higher: slr, than: slr-antonyms}
