"""Chooses the data sets and splits of `refgen table`, and loads what each row's members say on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from refgen.data.dataset import Dataset
from refgen.data.matching import match_predictions
from refgen.data.pooling import by_split, split_names
from refgen.data.readers.predictions import read_predictions
from refgen.data.records import split_order
from refgen.errors import require, suggestion
from refgen.metrics.protocols import Protocol
from refgen.results.systems import (
    GREEDY,
    Lineup,
    System,
    dataset_to_show,
    file_system,
    require_current,
    run_of,
    run_system,
    shared_referents,
)
from refgen.runs.folder import Run
from refgen.runs.training_data import is_own_data
from refgen.tables.systems.entries import Entry, Member


@dataclass(frozen=True)
class Selection:
    """What the user asks the columns to be.

    Attributes:
        data: The data sets. By default they are the runs' own, and no run is shown on another.
        split: The value of `--split`. By default, each data set shows the splits of its files, or else val.
        decoding: The decoder of the runs that name none.
        protocol: Whose items and references to score on.
    """

    data: Sequence[Path] = ()
    split: str | None = None
    decoding: str = GREEDY
    protocol: Protocol = field(default_factory=Protocol)


def line_up_splits(entries: Sequence[Entry], selection: Selection) -> list[list[Lineup]]:
    """Load a lineup for each data set and split. Each system in it is a member, and has the label of its row."""
    datasets = _datasets(entries, selection.data)
    splits_of_each = chosen_splits(datasets, selection.split)
    benchmarks = [selection.protocol.on(dataset) for dataset in datasets]
    members = [_members_on(dataset, datasets, entries, may_cross=bool(selection.data)) for dataset in datasets]
    lineups = []
    for dataset, splits, benchmark, its_members in zip(datasets, splits_of_each, benchmarks, members, strict=True):
        require(its_members, f"None of these systems is for {dataset.path}. Leave that --data out.")
        lineups.append([part.under(benchmark) for part in _line_up(dataset, splits, its_members, selection.decoding)])
    return lineups


def _datasets(entries: Sequence[Entry], data: Sequence[Path]) -> list[Dataset]:
    if data:
        datasets = [Dataset.open(path) for path in data]
    else:
        sources = [member.source for entry in entries for member in entry.members if run_of(member.source)]
        require(sources, "A predictions file does not say where its data set is. Add --data DATA.")
        datasets = [dataset_to_show([source], None) for source in sources]
    return distinct(datasets)


def distinct(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Keep one data set for each folder, however its path was spelt."""
    return list({dataset.path.resolve(): dataset for dataset in datasets}.values())


def chosen_splits(datasets: Sequence[Dataset], split: str | None) -> list[str | None]:
    """Give each data set those of the chosen splits that it has, in the form of `--split`."""
    if not split:
        return [None for _ in datasets]
    if len(datasets) == 1:
        return [",".join(split_names(datasets[0], split))]
    names = [name.strip() for name in split.split(",") if name.strip()]
    known = {name for dataset in datasets for name in dataset.splits}
    for name in names:
        require(name in known, f"None of the data sets has a split '{name}'.{suggestion(name, known)}")
    chosen: list[str | None] = []
    for dataset in datasets:
        its_names = [name for name in names if name in dataset.splits]
        require(its_names, f"{dataset.path} has none of {split}. Add one of {', '.join(dataset.splits)} to --split.")
        chosen.append(",".join(its_names))
    return chosen


def _members_on(
    dataset: Dataset, datasets: Sequence[Dataset], entries: Sequence[Entry], may_cross: bool
) -> list[tuple[str, Member]]:
    """List each row's label with its members for a data set. A row that has none may cross over with its runs."""
    labelled = []
    for entry in entries:
        members = [member for member in entry.members if dataset in _datasets_of(member, datasets)]
        if not members and may_cross:
            members = [member for member in entry.members if isinstance(member.source, Run)]
        _require_one_experiment(entry.label, members)
        labelled += [(entry.label, member) for member in members]
    return labelled


def _datasets_of(member: Member, datasets: Sequence[Dataset]) -> list[Dataset]:
    """Find the data sets that a run was trained on, or that a file was made for."""
    if isinstance(member.source, Run):
        return [dataset for dataset in datasets if is_own_data(member.source, dataset)]
    paths = ", ".join(str(dataset.path) for dataset in datasets)
    if member.qualifier:
        folder = Path(member.qualifier).resolve()
        named = [each for each in datasets if each.path.resolve() == folder or each.path.name == member.qualifier]
        require(named, f"{member.path}@{member.qualifier} names none of the data sets: {paths}.")
        return named
    if len(datasets) == 1:
        return list(datasets)
    made_for = read_predictions(member.source).origin.get("dataset")
    known = [dataset for dataset in datasets if made_for and made_for in (dataset.fingerprint, dataset.subset_of)]
    require(known, f"Say which of {paths} the file {member.path} is for, as in {member.path}@{datasets[0].path}.")
    return known


def _require_one_experiment(label: str, members: Sequence[Member]) -> None:
    """Refuse a row of runs that differ in more than their random seeds. A run's file counts as that run."""
    runs = list(dict.fromkeys(run for member in members if (run := run_of(member.source))))
    if len(runs) < 2:
        return
    from refgen.results.seeds import repeat_of  # It imports torch, which files alone do not need.

    first, *others = runs
    for run in others:
        differences = repeat_of(first).differences(repeat_of(run), trust_gone_folders=True)
        require(
            not differences,
            f"The row {label} would average {first.path} and {run.path}, which differ in more than their random seeds: "
            f"{', '.join(differences[:5])}. Give each its own label.",
        )


def _line_up(dataset: Dataset, split: str | None, members: Sequence[tuple[str, Member]], decoding: str) -> list[Lineup]:
    """Load the lineup of each split. A file that lacks a split is not in its lineup."""
    files = {}
    for label, member in members:
        if isinstance(member.source, Path):
            predictions = match_predictions(read_predictions(member.path), dataset, member.path, split, any_split=True)
            files[label, member] = file_system(label, member.path, predictions)
    require_current(list(files.values()), dataset)
    parts = {key: by_split(system.predictions, dataset) for key, system in files.items()}
    splits_of_files = sorted({name for part in parts.values() for name in part}, key=split_order)

    lineups = []
    for name in split_names(dataset, split) if split else splits_of_files or ["val"]:
        systems = []
        for label, member in members:
            if isinstance(member.source, Run):
                systems.append(run_system(label, member.source, dataset, name, member.qualifier or decoding))
                require_current(systems[-1:], dataset)
            elif name in parts[label, member]:
                systems.append(replace(files[label, member], predictions=parts[label, member][name]))
        require(systems, f"None of these files has {name} of {dataset.path}. Leave it out of --split.")
        _require_one_decoder(systems)
        _require_distinct_models(systems)
        lineups.append(Lineup(dataset, shared_referents(systems, dataset), systems, {}))
    return lineups


def _require_one_decoder(systems: Sequence[System]) -> None:
    """Refuse a row that would average the output of different decoders as if they were random seeds."""
    first_of_row: dict[str, System] = {}
    for system in systems:
        if "decoding" not in system.predictions.origin:
            continue
        first = first_of_row.setdefault(system.name, system)
        first_decoder, decoder = (each.predictions.origin["decoding"] for each in (first, system))
        require(
            _without_seeds(first_decoder) == _without_seeds(decoder),
            f"The row {system.name} would average the decoders {first_decoder} and {decoder}, in {first.file} and "
            f"{system.file}. Give each its own label.",
        )


def _without_seeds(decoder: str) -> str:
    """Drop from a decoder's name what differs between random seeds: that of its draws, or its reranker's digest."""
    varying = r"-[0-9a-f]{6}(?=-prompt|$)" if "-reranked" in decoder else r"-seed\d+"
    return re.sub(varying, "", decoder)


def _require_distinct_models(systems: Sequence[System]) -> None:
    """Refuse a row that holds one model's output twice, which would shrink its spread."""
    seen: dict[tuple[str, str, str | None], Path] = {}
    for system in systems:
        origin = system.predictions.origin
        if "weights" in origin:
            other = seen.setdefault((system.name, origin["weights"], origin.get("decoding")), system.file)
            require(
                other is system.file,
                f"The row {system.name} has the same model twice, in {other} and {system.file}. Leave one out.",
            )
