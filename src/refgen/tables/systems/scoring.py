"""Computes the cells of `refgen table`, with their intervals and their differences from a baseline."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from refgen.data.pooling import pool
from refgen.data.records import Predictions, group_by
from refgen.errors import require_among
from refgen.metrics.diversity import bigram_ttr, cider_margin, novelty
from refgen.metrics.functions import TextFunction
from refgen.metrics.meteor import MeteorProcess
from refgen.metrics.resampled import KEYS, ResampledScorer
from refgen.metrics.signed import signature
from refgen.metrics.significance import RESAMPLES, Estimate, Interval, difference_of_groups, over_seeds
from refgen.results.comparable import unqualified
from refgen.results.compare import items_of, require_independent
from refgen.results.per_item import function_fields
from refgen.results.scores import COUNTS, LISTENER_ACCURACY
from refgen.results.systems import Lineup, System
from refgen.tables.cells import Cell, paired_difference
from refgen.text import normalise

if TYPE_CHECKING:
    from refgen.inference.trained_listener import TrainedListener

WITHOUT_INTERVAL = ("ttr", "cider_margin", "novel", "coverage")
METRICS = (*KEYS, *WITHOUT_INTERVAL)
"""The values of `--metrics`."""

_UNBOUNDED = ("cider", "asl", *COUNTS)


@dataclass(frozen=True)
class Scoring:
    """What the user asks the cells to be.

    Attributes:
        metrics: Some of `METRICS`, or `HUMAN_ACCURACY` if the rows are listeners.
        functions: The functions of `--score`.
        listeners: By the key of their accuracy.
        baseline: The label of the row that the others are compared with.
        resamples: The size of the bootstrap.
    """

    metrics: Sequence[str]
    functions: Sequence[TextFunction] = ()
    listeners: Mapping[str, "TrainedListener"] = field(default_factory=dict)
    baseline: str | None = None
    resamples: int = RESAMPLES

    @property
    def keys(self) -> list[str]:
        """The keys of all scores, in the order of their columns."""
        return [*self.metrics, *(function.key for function in self.functions), *self.listeners]

    def check_baseline(self, labels: Sequence[str]) -> None:
        """Refuse a baseline that is none of the rows."""
        if self.baseline is not None:
            require_among(self.baseline, labels, f"--baseline {self.baseline} is no row of: {', '.join(labels)}.")


@dataclass(frozen=True)
class Output:
    """What one member of a row says on a lineup's referents.

    Attributes:
        predictions: Its expressions and their origin.
        of_each: The listeners' hits and the functions' values, by key and then by `ref_id`.
        seed: The random seed of its run, if it has one.
    """

    predictions: Predictions
    of_each: dict[str, dict[int, float]]
    seed: int | None


@dataclass(frozen=True)
class Block:
    """The cells of one split, or of several pooled ones. Only rows with expressions for it have cells.

    Attributes:
        lineup: The data set and the referents.
        outputs: Those of each row's members, by its label.
        cells: By label and key.
        differences: Each row minus the baseline, by label and key.
        signatures: By label, that of each member.
        group: The size of the lineup's objects, if it holds only those of one size.
    """

    lineup: Lineup
    outputs: dict[str, list[Output]]
    cells: dict[tuple[str, str], Cell]
    differences: dict[tuple[str, str], Interval]
    signatures: dict[str, list[str]]
    group: str | None = None

    @property
    def name(self) -> str:
        """The name of its splits, and of its group if it has one."""
        return f"{self.lineup.split}, {self.group}" if self.group else self.lineup.split


def outputs_on(lineup: Lineup, scoring: Scoring) -> dict[str, list[Output]]:
    """Run the listeners and the functions on a split's lineup. The outputs are by label, in order of random seed."""
    for listener in scoring.listeners.values():
        require_independent(listener, lineup.systems)
    outputs = {}
    for label, systems in group_by(lineup.systems, lambda system: system.name).items():
        outputs[label] = sorted((_output(lineup, system, scoring) for system in systems), key=lambda o: o.seed or 0)
    return outputs


def _output(lineup: Lineup, system: System, scoring: Scoring) -> Output:
    items = items_of(lineup, system, scoring.functions)
    hits = {key: replace(items, judge=listener).hits for key, listener in scoring.listeners.items()}
    seed = system.run.config()["seed"] if system.run else None
    return Output(system.predictions, items.values | hits, seed)


def pooled(
    lineups: Sequence[Lineup], outputs: Sequence[dict[str, list[Output]]]
) -> tuple[Lineup, dict[str, list[Output]]]:
    """Join the splits of one data set. A row is left out unless it has equally many members on each of them."""
    joined = {}
    for label in outputs[0]:
        by_split = [of_split.get(label, []) for of_split in outputs]
        if len({len(members) for members in by_split}) == 1:
            joined[label] = [_pooled_output(lineups, parts) for parts in zip(*by_split, strict=True)]
    referents = sorted(referent for lineup in lineups for referent in lineup.referents)
    return replace(lineups[0], referents=referents, systems=[]), joined


def _pooled_output(lineups: Sequence[Lineup], parts: Sequence[Output]) -> Output:
    predictions = pool({lineup.split: part.predictions for lineup, part in zip(lineups, parts, strict=True)})
    of_each: dict[str, dict[int, float]] = {}
    for part in parts:
        for key, values in part.of_each.items():
            of_each.setdefault(key, {}).update(values)
    return Output(predictions, of_each, parts[0].seed)


def score_block(
    lineup: Lineup, outputs: dict[str, list[Output]], scoring: Scoring, meteor: MeteorProcess | None
) -> Block:
    """Score every member on the same resamples of the lineup's images, and average each row's."""
    scorer = lineup.scorer(meteor, scoring.resamples)
    cells = {}
    estimates: dict[tuple[str, str], list[Estimate]] = {}
    for label, members in outputs.items():
        for key, of_members in _estimates(scorer, members, scoring).items():
            estimates[label, key] = of_members
            values = {index: estimate.value for index, estimate in enumerate(of_members)}
            cells[label, key] = Cell(values, interval=interval_of(key, of_members, scoring))
        for key in WITHOUT_INTERVAL:
            if key in scoring.metrics:
                cells[label, key] = _cell_without_interval(key, lineup, members)

    differences = {}
    for (label, key), of_row in estimates.items():
        of_baseline = estimates.get((str(scoring.baseline), key))
        if scoring.baseline in (None, label) or not of_baseline:
            continue
        if difference := _difference(outputs[str(scoring.baseline)], of_baseline, outputs[label], of_row):
            differences[label, key] = difference
    signatures = {label: [_signature(lineup, each, scoring) for each in members] for label, members in outputs.items()}
    return Block(lineup, outputs, cells, differences, signatures)


def _estimates(scorer: ResampledScorer, members: Sequence[Output], scoring: Scoring) -> dict[str, list[Estimate]]:
    """Estimate the scores that all of a row's members have, by key."""
    each = [
        scorer.score(member.predictions.expressions, scoring.metrics) | scorer.means(member.of_each)
        for member in members
    ]
    return {
        key: [estimates[key] for estimates in each] for key in each[0] if all(key in estimates for estimates in each)
    }


def interval_of(key: str, estimates: Sequence[Estimate], scoring: Scoring) -> Interval | None:
    """Give the interval of a row's mean, within what its score can be. A user's function can be anything."""
    if not all(estimate.has_interval for estimate in estimates):
        return None
    interval = over_seeds(estimates)
    if key not in scoring.metrics and unqualified(key) != LISTENER_ACCURACY:
        return interval
    highest = math.inf if key in _UNBOUNDED else 1.0
    return interval._replace(low=max(interval.low, 0.0), high=min(interval.high, highest))


def _cell_without_interval(key: str, lineup: Lineup, members: Sequence[Output]) -> Cell:
    values = {}
    for index, member in enumerate(members):
        expressions = [normalise(member.predictions.expressions[referent.ref_id]) for referent in lineup.referents]
        if key == "ttr":
            value = bigram_ttr(expressions)
        elif key == "cider_margin":
            value = cider_margin(lineup.referents, expressions)
        else:
            references = [text for referent in lineup.referents for text in referent.references]
            training = [text for referent in lineup.dataset.splits.get("train", []) for text in referent.references]
            value = novelty(expressions, references, training)[key]
        if value is None:
            return Cell({})
        values[index] = value
    return Cell(values)


def _difference(
    baseline: Sequence[Output], of_baseline: Sequence[Estimate], row: Sequence[Output], of_row: Sequence[Estimate]
) -> Interval | None:
    """Subtract the baseline from a row. Runs are paired by random seed if both rows have the same ones."""
    if not all(estimate.has_interval for estimate in [*of_baseline, *of_row]):
        return None
    seeds = [member.seed for member in row]
    if None not in seeds and len(set(seeds)) == len(seeds) and seeds == [member.seed for member in baseline]:
        return paired_difference(dict(enumerate(of_baseline)), dict(enumerate(of_row)))
    return difference_of_groups(of_baseline, of_row)


def _signature(lineup: Lineup, output: Output, scoring: Scoring) -> str:
    listeners = "".join(f"|listener:{listener.opened.fingerprint}" for listener in scoring.listeners.values())
    return (
        signature(lineup.dataset, lineup.referents, output.predictions.origin)
        + listeners
        + function_fields(scoring.functions)
    )
