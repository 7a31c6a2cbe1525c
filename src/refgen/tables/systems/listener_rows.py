"""Builds the blocks of `refgen table --as-listeners`: how often each listener finds the object from the references."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from refgen.data.dataset import Dataset
from refgen.data.pooling import split_names
from refgen.data.records import Predictions, Referent, group_by
from refgen.errors import require
from refgen.features.hardware import choose_device
from refgen.inference.trained_listener import TrainedListener
from refgen.listeners.accuracy import hits
from refgen.metrics.significance import Estimate, Resamples
from refgen.results.scores import HUMAN_ACCURACY
from refgen.results.sizes import SIZE_GROUPS, size_group
from refgen.results.systems import Lineup
from refgen.runs.features import dataset_of
from refgen.runs.listeners import open_listeners, part_names
from refgen.tables.cells import Cell
from refgen.tables.systems.build import Pooling
from refgen.tables.systems.columns import Selection, chosen_splits, distinct
from refgen.tables.systems.entries import checked_labels
from refgen.tables.systems.scoring import Block, Output, Scoring, interval_of

Rows = Mapping[str, TrainedListener]
"""The listeners by their labels."""
_Hits = Mapping[str, Mapping[int, float]]
"""How many of a referent's references were resolved, by label and then by `ref_id`."""


def read_listener_rows(words: Sequence[str], labels: Sequence[str] | None, device: str) -> Rows:
    """Open the listener of each `[LABEL=]LISTENER`. `labels` renames the rows."""
    found, names = zip(*map(_parse, words), strict=True)
    labels = checked_labels(found, labels)
    opened = open_listeners(names, choose_device(device))
    return dict(zip(labels, map(TrainedListener, names, opened), strict=True))


def _parse(word: str) -> tuple[str, str]:
    """Split an argument into its label and its listener. The label may hold `=`, and so may a path that exists."""
    name = word
    while any("=" in part and not Path(part).expanduser().exists() for part in part_names(name)):
        name = name.partition("=")[2]
    require(name, f"{word} names no listener. Write LISTENER or LABEL=LISTENER.")
    label = word.removesuffix(name).removesuffix("=").strip()
    return label or name, name


def listener_blocks(rows: Rows, selection: Selection, scoring: Scoring, pooling: Pooling, by_size: bool) -> list[Block]:
    """Score the listeners on each data set and split.

    Args:
        rows: The listeners.
        selection: The data sets and the splits.
        scoring: Any baseline, and the size of the bootstrap.
        pooling: Whether each data set's splits are shown apart, together or both.
        by_size: Whether each block is followed by one for each size of object.
    """
    scoring.check_baseline(list(rows))
    datasets = _datasets(rows, selection.data)
    blocks = []
    for dataset, split in zip(datasets, chosen_splits(datasets, selection.split), strict=True):
        splits = [dataset.split(name) for name in split_names(dataset, split or "val")]
        together = sorted(referent for referents in splits for referent in referents)
        lineups = [Lineup(dataset, referents, [], {}) for referents in pooling.shown(splits, together.copy)]
        parts = [part for lineup in lineups for part in _parts(lineup, by_size)]
        resolved = {label: _count_resolved(listener, dataset, together) for label, listener in rows.items()}
        blocks += [_block(lineup, group, rows, resolved, scoring) for group, lineup in parts]
    return blocks


def _datasets(rows: Rows, data: Sequence[Path]) -> list[Dataset]:
    if data:
        return distinct([Dataset.open(path) for path in data])
    runs = [part.run for listener in rows.values() for part in listener.opened.models if part.run]
    require(runs, "None of these listeners is a run, so none says where the data set is. Add --data DATA.")
    return [dataset_of(runs, None)]


def _parts(lineup: Lineup, by_size: bool) -> Iterator[tuple[str | None, Lineup]]:
    """Yield the whole lineup, and with `by_size` each size that it has, with that group's name."""
    yield None, lineup
    if not by_size:
        return
    groups = group_by(lineup.referents, lambda referent: size_group(lineup.dataset.annotations, referent))
    require(None not in groups, f"{lineup.dataset.path} lacks the sizes of some photos. Leave out --by-size.")
    for name in SIZE_GROUPS:
        if name in groups:
            yield name, replace(lineup, referents=groups[name])


def _count_resolved(listener: TrainedListener, dataset: Dataset, referents: Sequence[Referent]) -> dict[int, float]:
    """Count, by `ref_id`, the references from which the listener finds the object."""
    counts = hits(listener.scorer(dataset, referents), [referent.references for referent in referents]).nansum(1)
    return {referent.ref_id: count for referent, count in zip(referents, counts.tolist(), strict=True)}


def _block(lineup: Lineup, group: str | None, rows: Rows, resolved: _Hits, scoring: Scoring) -> Block:
    """Estimate every listener's accuracy on the same resamples of the lineup's images."""
    referents = lineup.referents
    counts = np.array([[resolved[label][referent.ref_id] for label in rows] for referent in referents])
    asked = np.array([len(referent.references) for referent in referents])
    image_ids = [referent.image_id for referent in referents]
    estimates: dict[str, Estimate] = {}
    if len(set(image_ids)) > 1:
        resamples = Resamples(image_ids, scoring.resamples)
        totals = resamples.totals(np.column_stack([counts, asked]))
        shares = totals[:, :-1] / totals[:, -1:]
        estimates = dict(zip(rows, map(resamples.bootstrapped, shares.T), strict=True))

    cells = {}
    differences = {}
    for label, accuracy in zip(rows, (counts.sum(0) / asked.sum()).tolist(), strict=True):
        interval = interval_of(HUMAN_ACCURACY, [estimates[label]], scoring) if estimates else None
        cells[label, HUMAN_ACCURACY] = Cell({0: accuracy}, interval=interval)
        if estimates and scoring.baseline and scoring.baseline != label:
            differences[label, HUMAN_ACCURACY] = (estimates[label] - estimates[scoring.baseline]).interval
    outputs = {label: [Output(Predictions({}), {}, None)] for label in rows}
    signatures = {label: [listener.signature_alone(lineup.dataset, referents)] for label, listener in rows.items()}
    return Block(lineup, outputs, cells, differences, signatures, group)
