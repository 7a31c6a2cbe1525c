"""Builds the blocks of `refgen table` from the user's systems and options."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from refgen.errors import require, require_among
from refgen.metrics.meteor import MeteorProcess
from refgen.results.comparable import qualified
from refgen.results.scores import LISTENER_ACCURACY, NAMES
from refgen.tables.systems.columns import Selection, line_up_splits
from refgen.tables.systems.entries import Entry
from refgen.tables.systems.scoring import METRICS, Block, Scoring, outputs_on, pooled, score_block

if TYPE_CHECKING:
    from refgen.inference.trained_listener import TrainedListener

Part = TypeVar("Part")


class Pooling(Enum):
    """Whether the splits of a data set also get a block together."""

    APART = "apart"
    BOTH = "both"
    TOGETHER = "together"

    def shown(self, splits: list[Part], pool: Callable[[], Part]) -> list[Part]:
        """List what gets a block, of a data set's `splits` and what `pool` makes of them."""
        if len(splits) == 1 or self is Pooling.APART:
            return splits
        return [pool()] if self is Pooling.TOGETHER else [*splits, pool()]


def read_metrics(text: str) -> list[str]:
    """Read the value of `--metrics`. A score may be given by its key or by its heading, as in `BLEU-1`."""
    key_of = {NAMES[key].lower(): key for key in METRICS}
    metrics = []
    for name in filter(None, (part.strip().lower() for part in text.split(","))):
        key = key_of.get(name, name)
        require(key != LISTENER_ACCURACY, f"--listener adds {key}. Leave it out of --metrics.")
        require_among(key, METRICS, f"There is no score '{name}'. --metrics takes: {', '.join(METRICS)}.")
        metrics.append(key)
    return list(dict.fromkeys(metrics))


def open_judges(paths: Sequence[Path], device: str) -> dict[str, "TrainedListener"]:
    """Open each `--listener`, by the key of its column. Several are told apart by their names."""
    paths = list(dict.fromkeys(paths))
    if not paths:
        return {}
    from refgen.inference.trained_listener import TrainedListener  # It imports torch, which files alone do not need.

    keys = [qualified(LISTENER_ACCURACY, name) for name in map(str, paths)] if paths[1:] else [LISTENER_ACCURACY]
    return {key: TrainedListener.open(path, device) for key, path in zip(keys, paths, strict=True)}


def score_blocks(
    entries: Sequence[Entry], selection: Selection, scoring: Scoring, pooling: Pooling, meteor: MeteorProcess | None
) -> list[Block]:
    """Score the rows on each data set and split.

    Args:
        entries: The rows.
        selection: The data sets, the splits and the protocol.
        scoring: The scores, and any baseline.
        pooling: Whether each data set's splits are shown apart, together or both.
        meteor: None leaves METEOR's cells empty.
    """
    require(scoring.keys, "The table has no score. Give --metrics, --score or --listener.")
    scoring.check_baseline([entry.label for entry in entries])
    blocks = []
    for lineups in line_up_splits(entries, selection):
        outputs = [outputs_on(lineup, scoring) for lineup in lineups]
        parts = pooling.shown(list(zip(lineups, outputs, strict=True)), partial(pooled, lineups, outputs))
        blocks += [score_block(lineup, its_outputs, scoring, meteor) for lineup, its_outputs in parts]
    return blocks
