"""How scores are named and rounded wherever they are shown."""

NAMES = {
    "cider": "CIDEr",
    **{f"bleu_{order}": f"BLEU-{order}" for order in range(1, 5)},
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "asl": "ASL",
    "vocabulary": "Vocabulary",
    "distinct_bigrams": "Bigrams",
    "ttr": "TTR",
    "duplicate_rate": "Duplicates",
    "cider_margin": "CIDEr margin",
    "listener_accuracy": "Listener",
    "novel": "Novel",
    "coverage": "Coverage",
}
COUNTS = ("vocabulary", "distinct_bigrams")
MISSING = "n/a"


def figure(key: str, value: float | None, digits: int | None = None, *, signed: bool = False) -> str:
    if value is None:
        return MISSING
    if digits is None:
        digits = 0 if key in COUNTS else 2 if key == "asl" else 3
    return f"{value:{'+' * signed}.{digits}f}"
