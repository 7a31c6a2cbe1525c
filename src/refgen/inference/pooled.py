"""Evaluates a model on several splits, each alone and all together."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from refgen.data.dataset import Dataset
from refgen.data.pooling import pool, split_names
from refgen.data.writers.predictions import write_predictions
from refgen.errors import require
from refgen.files import digest
from refgen.inference.decoders import Decoding
from refgen.inference.evaluate import Evaluation, evaluate, own_dataset, score_listener
from refgen.metrics.scores import Scorer
from refgen.metrics.signed import score_predictions
from refgen.runs.folder import Run

log = logging.getLogger(__name__)


def evaluate_splits(
    run: str | Path,
    splits: str,
    scorer: Scorer,
    decoding: Decoding,
    *,
    data: Path | None = None,
    meteor: bool = True,
    out: Path | None = None,
    **options: Any,
) -> tuple[Evaluation, list[Evaluation]]:
    """Evaluate each split as `evaluate` does, which also explains the arguments, and pool the results.

    Each split is stored as if it had been evaluated alone. A speaker that is not a run also gets one file with the
    predictions for all of them, which is `out` if that is given.

    Args:
        splits: The value of `--split`, such as `testA,testB`.

    Returns:
        The evaluation of all the splits together and, if there are several, that of each.
    """
    dataset = Dataset.open(data) if data else own_dataset(run)
    names = split_names(dataset, splits)
    options |= {"data": data, "meteor": meteor}
    if len(names) == 1:
        return evaluate(run, names[0], scorer, decoding, out=out, **options), []

    is_run = Run(Path(run)).exists
    require(not (out and is_run), "A run keeps its predictions in its own folder. Leave out --out.")
    require(not out or not out.exists(), f"{out} exists. Give --out a new file.")
    parts = [evaluate(run, name, scorer, decoding, **options) for name in names]
    pooled = _pool(parts, scorer, meteor)
    if not is_run and pooled.predictions.expressions:  # A listener has none.
        file = out or _pooled_file(pooled, parts)
        write_predictions(file, pooled.predictions)
        log.info("The predictions for all of these splits are in %s.", file)
        pooled = replace(pooled, file=file)
    return pooled, parts


def _pool(parts: list[Evaluation], scorer: Scorer, meteor: bool) -> Evaluation:
    last = parts[-1]
    dataset = last.dataset
    predictions = pool({part.split: part.predictions for part in parts})
    if predictions.expressions:
        signed = score_predictions(predictions, dataset, scorer, last.model_path, meteor=meteor)
        if last.judge:
            signed = last.judge.judge(signed, predictions, dataset)
    else:  # The model is a listener.
        assert last.judge
        referents = sorted(referent for part in parts for referent in dataset.split(part.split))
        signed = score_listener(last.judge, dataset, referents)
    split = "+".join(part.split for part in parts)
    return replace(last, split=split, predictions=predictions, signed=signed, file=None)


def _pooled_file(pooled: Evaluation, parts: list[Evaluation]) -> Path:
    """Name the pooled predictions after the splits' own files, beside which they go."""
    files = [part.file for part in parts if part.file]
    identity = digest(*(file.name for file in files))[:6]
    return files[0].with_name(f"{pooled.split}-{pooled.predictions.origin['decoding']}-{identity}.json")
