"""Names and rounds scores wherever they are shown."""

from collections.abc import Sequence

from refgen.data.dataset import Dataset
from refgen.data.records import Referent
from refgen.metrics.diversity import human_diversity
from refgen.results.comparable import unqualified

NAMES = {
    "cider": "CIDEr",
    "bleu_1": "BLEU-1",
    "bleu_2": "BLEU-2",
    "bleu_3": "BLEU-3",
    "bleu_4": "BLEU-4",
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "asl": "ASL",
    "vocabulary": "Vocabulary",
    "matched_vocabulary": "Matched vocabulary",
    "distinct_bigrams": "Bigrams",
    "ttr": "TTR",
    "duplicate_rate": "Duplicates",
    "cider_margin": "CIDEr margin",
    "listener_accuracy": "Listener",
    "novel": "Novel",
    "coverage": "Coverage",
}
COUNTS = ("vocabulary", "matched_vocabulary", "distinct_bigrams")
"""The scores that are whole numbers."""
LISTENER_ACCURACY = "listener_accuracy"
HUMAN_ACCURACY = "human_accuracy"
MISSING = "n/a"

_MOST_EXTRA_DIGITS = 3


def score_name(key: str) -> str:
    """Spell a score's key as a heading, with any qualifier that it has. A user's score keeps its key."""
    plain_key = unqualified(key)
    return NAMES.get(plain_key, plain_key) + key.removeprefix(plain_key)


def format_score(key: str, value: float | None, digits: int | None = None, *, signed: bool = False) -> str:
    """Round a score for display.

    Args:
        key: Which score it is.
        value: None is shown as `MISSING`.
        digits: The number of decimals. By default, the usual number for that score.
        signed: For a difference or a bound of one. It gets a sign, and more decimals if it would read as 0.
    """
    if value is None:
        return MISSING
    if digits is None:
        digits = _usual_digits(key)
    value += 0.0  # This turns -0.0 into 0.0.
    if not signed:
        return f"{value:.{digits}f}"
    for more_digits in range(digits, digits + _MOST_EXTRA_DIGITS + 1):
        if round(value, more_digits) != 0:
            return f"{value:+.{more_digits}f}"
    return f"{value:+.{digits}f}"


def _usual_digits(key: str) -> int:
    if key in COUNTS:
        return 0
    return 2 if key == "asl" else 3


def human_ceiling(dataset: Dataset, referents: Sequence[Referent], where: str = "") -> str:
    """Say in a sentence how diverse the references are. `where`, such as " of testA", follows "each referent"."""
    diversity = human_diversity(referents)
    counts = f"{diversity['vocabulary']:,} words and {diversity['distinct_bigrams']:,} bigrams"
    ttr = "" if diversity["ttr"] is None else f", with a TTR of {diversity['ttr']:.3f}"
    who = "the model-labelled references" if dataset.has_model_references(referents) else "people"
    return f"With one reference for each referent{where}, {who} use {counts}{ttr}."
