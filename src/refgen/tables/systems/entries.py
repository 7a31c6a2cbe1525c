"""Reads the `SYSTEM` arguments of `refgen table` into the entries that become its rows."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from refgen.errors import RefgenError, require
from refgen.results.systems import Source, default_names, has_speaker
from refgen.runs.finding import find_runs
from refgen.runs.folder import Run

log = logging.getLogger(__name__)

_SEED_AT_END = re.compile(r"[-_=./ ]*(?:seed)?[-_=./ ]*\d*$")


@dataclass(frozen=True)
class Member:
    """A run or a predictions file in a row.

    Attributes:
        source: The run or the file.
        qualifier: What followed its `@`: the name of a run's decoder, or a file's data set.
    """

    source: Source
    qualifier: str | None

    @property
    def path(self) -> Path:
        """The run's folder, or the file."""
        return self.source.path if isinstance(self.source, Run) else self.source


@dataclass(frozen=True)
class Entry:
    """A row. Members that cover the same split are its random seeds, and others fill its other columns."""

    label: str
    members: list[Member]


def read_entries(words: Sequence[str], labels: Sequence[str] | None = None) -> list[Entry]:
    """Find the systems, and group them into rows in the order in which they first come.

    Systems with one label share a row. So do runs without a label that differ only in their random seeds.

    Args:
        words: Each is `[LABEL=]PATH[@QUALIFIER]`. The path is a run, a folder of runs, a file or a glob.
        labels: A new label for each of the resulting rows.
    """
    labelled: dict[tuple[str | None, Path, str | None], Member] = {}
    for word in words:
        label, paths, qualifier = _parse(word)
        members = [Member(source, qualifier) for path in paths for source in _sources(path)]
        require(members, f"{word} holds no run with a trained speaker. Give one that has, or a predictions file.")
        labelled |= {(label, member.path.resolve(), qualifier): member for member in members}

    groups: list[tuple[str | None, list[Member]]] = []
    for (label, _, _), member in labelled.items():
        for group_label, members in groups:
            if label == group_label and (label or _is_another_seed(member, members)):
                members.append(member)
                break
        else:
            groups.append((label, [member]))

    names = iter(_names([members for label, members in groups if not label]))
    labels = checked_labels([label or next(names) for label, _ in groups], labels)
    return [Entry(label, members) for label, (_, members) in zip(labels, groups, strict=True)]


def checked_labels(found: Sequence[str], given: Sequence[str] | None) -> Sequence[str]:
    """Label the rows by `--label`, or else as they were `found`, and refuse two rows of one name."""
    labels = given or found
    require(len(labels) == len(found), f"Give one --label for each of these {len(found)} rows: {', '.join(found)}.")
    require(
        len(set(labels)) == len(labels),
        f"Two rows have one name, among: {', '.join(labels)}. Give each its own, as LABEL=PATH.",
    )
    return labels


def _parse(word: str) -> tuple[str | None, list[Path], str | None]:
    """Split an argument into its label, paths and qualifier. A path may hold `=` and `@` itself."""
    for label, path, qualifier in _readings(word):
        path = os.path.expanduser(path)  # noqa: PTH111 - the shell leaves a tilde behind a label, and this is a glob
        matches = [path] if os.path.lexists(path) else sorted(glob.glob(path))  # noqa: PTH207 - it may be absolute
        if matches:
            return label, [Path(match) for match in matches], qualifier
    raise RefgenError(f"{word} names no run, folder or file. Write PATH or LABEL=PATH, and check the path.")


def _readings(word: str) -> Iterator[tuple[str | None, str, str | None]]:
    starts = [0, *(match.end() for match in re.finditer("=", word))]
    for start in starts:
        label = word[: max(0, start - 1)].strip() or None
        yield label, word[start:], None
        path, _, qualifier = word[start:].rpartition("@")
        if path and qualifier:
            yield label, path, qualifier


def _sources(path: Path) -> Iterator[Source]:
    if not path.is_dir():
        yield path
        return
    for run in find_runs(path):
        if has_speaker(run):
            yield run
        else:
            log.warning("%s has no trained speaker, and gets no row. For listeners, add --as-listeners.", run.path)


def _is_another_seed(member: Member, group: Sequence[Member]) -> bool:
    """Check whether a member is a run of the group's experiment and decoder, with random seeds that it lacks."""
    runs = [each.source for each in (member, *group) if isinstance(each.source, Run)]
    if len(runs) <= len(group) or member.qualifier != group[0].qualifier:
        return False
    from refgen.results.seeds import repeat_of  # It imports torch, which files alone do not need.

    new, *others = map(repeat_of, runs)
    return not new.differences(others[0]) and all(new.seeds != other.seeds for other in others)


def _names(groups: Sequence[Sequence[Member]]) -> list[str]:
    """Name each group by what its members' short names share, or by its first member where that is not enough."""
    sources = list(dict.fromkeys(member.source for group in groups for member in group))
    name_of = dict(zip(sources, default_names(sources), strict=True))
    shared_names = []
    first_names = []
    for group in groups:
        names = [name_of[member.source] for member in group]
        suffix = f" ({group[0].qualifier})" if group[0].qualifier else ""
        shared_names.append((_shared_name(names) or names[0]) + suffix)
        first_names.append(names[0] + suffix)
    return shared_names if len(set(shared_names)) == len(groups) else first_names


def _shared_name(names: Sequence[str]) -> str:
    """Find `mle` in `seed0/mle` and `seed1/mle`, or in `mle-seed0` and `mle-seed1`."""
    if len(names) == 1:
        return names[0]
    last_parts = {name.rpartition("/")[2] for name in names}
    if len(last_parts) == 1:
        return last_parts.pop()
    return _SEED_AT_END.sub("", os.path.commonprefix(list(names)))  # noqa: RUF071 - these are names, not paths
