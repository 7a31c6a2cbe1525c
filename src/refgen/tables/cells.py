"""What the tables of `reproduce` and of `refgen table` share: a score over random seeds, and how it is printed."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from refgen.data.dataset import Dataset
from refgen.data.records import Referent
from refgen.metrics.significance import Estimate, Interval, over_seeds
from refgen.results.scores import COUNTS, format_score
from refgen.tables.markup import Best

if TYPE_CHECKING:
    from refgen.inference.trained_listener import TrainedListener


class Spread(Enum):
    """What stands behind a cell's mean. The values are those of `--spread`."""

    INTERVAL = "interval"
    DEVIATION = "sd"
    NONE = "none"


@dataclass(frozen=True)
class Cell:
    """Holds one score of one row on one split: its `values` by random seed, the paper's value, and its interval."""

    values: dict[int, float]
    published: float | None = None
    interval: Interval | None = None

    @property
    def mean(self) -> float | None:
        """The mean over random seeds, or None if no run has the score."""
        return statistics.fmean(self.values.values()) if self.values else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over random seeds, or None with fewer than two."""
        return statistics.stdev(self.values.values()) if len(self.values) > 1 else None


def paired_difference(first: Mapping[int, Estimate], second: Mapping[int, Estimate]) -> Interval | None:
    """Subtract `first` from `second` on the random seeds that both have. None means that they cannot be compared."""
    paired = [second[seed] - first[seed] for seed in second if seed in first]
    if not paired or not all(estimate.has_interval for estimate in paired):
        return None
    return over_seeds(paired)


def format_column(score: str, cells: Sequence[Cell], spread: Spread, published_digits: int | None = None) -> list[str]:
    """Format the cells that compare with each other, and mark the best. Means that are printed alike are all best.

    Args:
        score: The key of their score.
        cells: One for each row.
        spread: What follows a mean, if the cell has it.
        published_digits: The decimals of the paper's values.
    """
    best = _best_mean(score, cells)
    texts = []
    for cell in cells:
        mean = format_score(score, cell.mean)
        text = mean
        if spread is Spread.DEVIATION and cell.spread is not None:
            text += f" ± {format_score(score, cell.spread)}"
        if spread is Spread.INTERVAL and cell.interval:
            text += f" [{format_score(score, cell.interval.low)}, {format_score(score, cell.interval.high)}]"
        if cell.published is not None:
            text += f" ({format_score(score, cell.published, published_digits)})"
        texts.append(Best(text) if best is not None and mean == format_score(score, best) else text)
    return texts


def _best_mean(score: str, cells: Sequence[Cell]) -> float | None:
    """Find the best mean of a column. A column with one mean has none, and no length is the best."""
    means = [cell.mean for cell in cells if cell.mean is not None]
    if len(means) < 2 or score == "asl":
        return None
    return min(means) if score == "duplicate_rate" else max(means)


def format_difference(score: str, difference: Interval) -> str:
    """Format a difference and its interval, with signs."""
    digits = 0 if score in COUNTS else 3
    value, low, high = (format_signed(score, number, digits) for number in difference)
    return f"{value} [{low}, {high}]"


def format_signed(score: str, value: float, digits: int) -> str:
    """Format a value with a plus sign or a minus sign, which is longer than a hyphen."""
    return format_score(score, value, digits, signed=True).replace("-", "−")


def listener_note(listener: "TrainedListener", tests: Sequence[tuple[Dataset, Sequence[Referent], str]]) -> str:
    """Say what a reader needs to weigh a listener's accuracies. Each test is a data set, its referents and a name."""
    results = []
    for dataset, referents, name in tests:
        accuracies = listener.accuracies(dataset, referents)
        human, chance = (format_score(key, accuracies[key]) for key in ("human_accuracy", "chance_accuracy"))
        remarks = f"chance {chance}"
        if dataset.has_model_references(referents):
            remarks += "; these words are model-labelled, not people's"
        if trained_on := listener.trained_on(dataset, referents):
            remarks += f"; trained on: {trained_on}"
        results.append(f"{human} on {name} ({remarks})")
    return f"The listener {listener.name} finds the object from people's words with accuracy {', '.join(results)}."
