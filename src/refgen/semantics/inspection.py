"""A matrix's rows in words, and the opposites that share mass in it."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from refgen.errors import require, suggestion
from refgen.semantics.matrices import TargetMatrix
from refgen.semantics.meanings import Meanings, Relation, both_ways
from refgen.semantics.targets import build_targets, sources_for
from refgen.semantics.word_lists import CONTRASTS, PICKED_ANTONYMS
from refgen.semantics.wordnet import NO_WORDNET, find_wordnet
from refgen.text import Vocabulary, tokenise

log = logging.getLogger(__name__)

LEAST_FLAGGED = 0.001
"""The full softmax gives every word something."""
_DEFAULT_WORDS = 12


@dataclass(frozen=True)
class Clash:
    word: str
    opposite: str
    mass: float
    uses: int
    """Of `word`, in the training split."""


@dataclass(frozen=True)
class Inspection:
    rows: dict[str, dict[str, float]]
    """For each word that was asked for, the entries that are not 0: its own, then the largest first."""
    opposites: list[Clash]
    """Over the whole vocabulary, those that move the most training mass first."""
    words: int
    softened: int
    """Words whose row is not one-hot."""
    own_entry: float
    """The diagonal, averaged over the training split's words."""
    on_opposites: float
    """The mass on opposites, averaged likewise."""
    coverage: str | None


def inspect_targets(
    matrix: TargetMatrix,
    expressions: tuple[str, ...],
    words: Sequence[str],
    *,
    min_count: int,
    vectors: str,
    keep_apart: bool,
    contrasts: str | None,
    wordnet: str | None,
) -> Inspection:
    """The matrix that training on `expressions` would use. With no `words`, it shows the commonest."""
    vocabulary, uses = Vocabulary.build(expressions, min_count), Counter(" ".join(expressions).split())
    require(vocabulary.words, f"No training word is used {min_count} times. Lower --min-count.")
    asked = tokenise(" ".join(words)) or vocabulary.words[:_DEFAULT_WORDS]
    for word in asked:
        require(
            word in vocabulary,
            f"'{word}' is not in the vocabulary: training uses it {uses[word]} times, and --min-count is {min_count}."
            + suggestion(word, vocabulary.words),
        )
    meanings = Meanings(sources_for(matrix, vectors, wordnet, keep_apart), expressions, vocabulary)
    targets = build_targets(matrix, meanings, keep_apart, contrasts)
    opposites, names = _opposites(meanings, contrasts), vocabulary.tokens
    total = sum(uses[word] for word in vocabulary.words)
    clashes = []
    for token, others in enumerate(opposites):
        row = targets.row(token) if others else {}
        shared = (other for other in sorted(others) if row.get(other, 0) > 0)
        clashes += [Clash(names[token], names[other], row[other], uses[names[token]]) for other in shared]
    rows = {word: targets.row(vocabulary.encode(word)[0]) for word in asked}
    return Inspection(
        {word: {names[other]: mass for other, mass in row.items()} for word, row in rows.items()},
        sorted((clash for clash in clashes if clash.mass >= LEAST_FLAGGED), key=lambda c: -c.mass * c.uses),
        len(vocabulary.words),
        int(targets.softened().sum()),
        sum(own * uses[name] for own, name in zip(targets.own().tolist(), names, strict=True)) / total,
        sum(clash.mass * clash.uses for clash in clashes) / total,
        meanings.vectors.coverage if matrix.uses_vectors else None,
    )


def _opposites(meanings: Meanings, contrasts: str | None) -> Relation:
    """The shipped lists, the user's, and WordNet's antonyms if that takes no download."""
    lists = [PICKED_ANTONYMS, CONTRASTS, *([Path(contrasts).expanduser()] if contrasts else [])]
    relations = [meanings.listed("contrasts", path, own=False) for path in lists]
    if find_wordnet(meanings.sources.wordnet):
        relations.append(meanings.antonyms())
    else:
        log.warning("%s. Until then, only the opposites in word lists are flagged.", NO_WORDNET)
    return both_ways(*relations)
