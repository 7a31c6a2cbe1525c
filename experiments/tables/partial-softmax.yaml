base: semantic
title: "The semantic paper's one gain: partial softmax against cross entropy"
notes:
  - The paper names no data set, split or backbone, so compare the order of its rows and not their values.
rows:
  slr-synonyms: null
  slr-wordnet: null
  slr-neighbours: null
  slr-antonyms: null
