"""`refgen evaluate`: decode a split with a run's best model, and score it."""

from dataclasses import dataclass
from pathlib import Path

import torch

from refgen.data.dataset import Dataset
from refgen.data.predictions import Predictions, write_predictions
from refgen.errors import require
from refgen.features.cache import FeatureCache
from refgen.features.hardware import choose_device, keep_freed_memory
from refgen.files import digest, read_versioned, write_json
from refgen.inference.decoders import Decoding
from refgen.metrics.scores import Scorer
from refgen.metrics.signed import SignedScores, score_predictions
from refgen.models.batch import SplitTensors, encode_references
from refgen.rewards import Context
from refgen.runs.checkpoint import Model
from refgen.runs.folder import FORMAT, Run

_SEQUENCES_PER_BATCH = 1024


@dataclass(frozen=True)
class Evaluation:
    run: Run
    dataset: Dataset
    split: str
    predictions: Predictions
    signed: SignedScores


def evaluate(
    run: Run,
    split: str,
    scorer: Scorer,
    decoding: Decoding = Decoding(),  # noqa: B008 - it is frozen
    *,
    data: Path | None = None,
    device: str = "auto",
    meteor: bool = True,
) -> Evaluation:
    """Decode in float32, and store the predictions and their scores in the run."""
    model, settings, where = Model.open(run), run.config()["data"], choose_device(device)
    dataset = _dataset(run, data or Path(settings["path"]))
    cache = FeatureCache.open(dataset, settings["backbone"])
    model.require_features(cache, run)
    tensors = SplitTensors.load(dataset, split, cache, model.vocabulary, model.speaker.config.max_length)

    def context() -> Context:
        return Context(model.vocabulary, *encode_references(dataset.split("train"), model.vocabulary), scorer.meteor)

    decoder = decoding.build(context, where)
    if meteor:
        scorer.start()
    keep_freed_memory()
    speaker = model.speaker.to(where)
    torch.manual_seed(decoding.seed or 0)
    said: list[list[int]] = []
    with torch.no_grad():
        for batch in tensors.batches(max(1, _SEQUENCES_PER_BATCH // decoding.sequences)):
            batch = batch.to(where)
            said += decoder.decode(speaker.unroll(batch.features), batch).tolist()

    predictions = Predictions(
        {r.ref_id: model.vocabulary.decode(tokens) for r, tokens in zip(tensors.referents, said, strict=True)},
        {
            "decoding": decoding.name,
            "backbone": cache.backbone,
            "dataset": dataset.fingerprint,
            "weights": model.fingerprint,
        },
    )
    path = run.predictions_file(split, decoding.name)
    write_predictions(path, predictions)
    signed = score_predictions(predictions, dataset, scorer, path, meteor=meteor)
    _store_scores(run.scores_file(split, decoding.name), signed, predictions)
    return Evaluation(run, dataset, split, predictions, signed)


def _store_scores(path: Path, signed: SignedScores, predictions: Predictions) -> None:
    """Name the weights, since training may go on, and keep a METEOR that this evaluation did without."""
    said = digest(*predictions.expressions.values())
    scores = {"format": FORMAT, **signed.as_dict(), "weights": predictions.origin["weights"], "predictions": said}
    if scores["meteor"] is None and path.exists():
        stored = read_versioned(path, FORMAT, ())
        scores["meteor"] = stored.get("meteor") if stored.get("predictions") == said else None
    write_json(path, scores)


def _dataset(run: Run, path: Path) -> Dataset:
    require(
        path.exists(),
        f"{path}, the data set of {run.path}, does not exist. If it has moved, add --data DATA.",
    )
    dataset = Dataset.open(path)
    require(
        dataset.fingerprint == run.record()["fingerprints"]["dataset"],
        f"{path} holds other annotations than {run.path} was trained on. Give --data that data set.",
    )
    return dataset
