"""`refgen evaluate`: decodes a split with a model of any kind, and scores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from refgen.data.dataset import Dataset
from refgen.data.records import Predictions, Referent
from refgen.errors import require
from refgen.features.hardware import choose_device
from refgen.files import digest, write_json
from refgen.inference.decoders import Decoding
from refgen.inference.destinations import destination_of
from refgen.inference.opening import OpenedModel, open_model
from refgen.inference.other_data import fit_to_data
from refgen.inference.predict import model_inputs, predict
from refgen.inference.trained_listener import REFERENCES, TrainedListener
from refgen.metrics.scores import Scorer
from refgen.metrics.signed import SignedScores, score_predictions, signature
from refgen.runs.evaluations import stored_split
from refgen.runs.features import dataset_of
from refgen.runs.folder import FORMAT, Run
from refgen.runs.train_overlap import count_trained_photos, warn_of_trained_photos

UNKNOWN_TRAINING_DATA = "unknown (these photos may not be held out)"


@dataclass(frozen=True)
class Evaluation:
    """A model's expressions for a split, and their scores."""

    model_path: Path
    """The folder or name of the model."""
    dataset: Dataset
    split: str
    predictions: Predictions
    signed: SignedScores
    judge: TrainedListener | None = None
    """The listener that judged the expressions, if one did."""
    file: Path | None = None
    """Where the predictions are stored, if one file holds them."""


def evaluate(
    run: Run | str | Path,
    split: str,
    scorer: Scorer,
    decoding: Decoding = Decoding(),  # noqa: B008 - it is frozen
    *,
    data: Path | None = None,
    device: str = "auto",
    meteor: bool = True,
    listener: Path | None = None,
    weights: Path | None = None,
    prompt: str | None = None,
    out: Path | None = None,
    warn: bool = True,
) -> Evaluation:
    """Decode a split in float32, score it, and store the results.

    Args:
        run: A model of any kind that `open_model` takes. A run stores the predictions and their scores.
        split: The split's name.
        scorer: Computes the scores.
        decoding: The decoder, by default greedy.
        data: Any data set, whose photos count as they are now. By default it is the run's own.
        device: auto, cpu, cuda, cuda:1, ...
        meteor: Whether to compute METEOR, which needs Java.
        listener: A run whose listener judges the expressions.
        weights: Where the weights of the model's pretrained network are now.
        prompt: What a published model is asked about the target.
        out: A new file for the predictions of a model that is not a run. By default they go below `predictions/`.
        warn: Whether to warn of photos that the model was trained on. The signature names them in any case.
    """
    dataset = Dataset.open(data) if data else own_dataset(run)
    referents = dataset.split(split)
    opened = open_model(run, weights=weights, dataset=dataset, prompt=prompt)
    destination = destination_of(opened, dataset, split, out)
    counts = opened.require_token_counts() if decoding.steering.frequency_penalty else ()
    judge = TrainedListener.open(listener, device) if listener else None
    if warn and opened.run:
        warn_of_trained_photos(opened.run, dataset, referents)
    if not opened.model.speaks:
        require(
            decoding == Decoding() and not listener,
            f"{opened.path} is a listener, and decodes nothing. "
            "Give it as --listener or --rerank with a speaker's run.",
        )
        return _evaluate_listener(opened, dataset, split, device)

    model, cache = fit_to_data(opened, dataset, split, device)
    if meteor:
        scorer.start()  # Java starts while the model decodes.
    model = replace(model, counts=counts)
    predictions = predict(model, dataset, split, cache, decoding, scorer, choose_device(device), _listeners(opened))
    predictions = replace(predictions, origin=_complete_origin(predictions.origin, opened, dataset, split))
    file = destination.store_predictions(predictions, cache)
    signed = score_predictions(predictions, dataset, scorer, file, meteor=meteor)
    if judge:
        signed = judge.judge(signed, predictions, dataset)
    destination.store_scores(signed, predictions)
    return Evaluation(opened.path, dataset, split, predictions, signed, judge, file)


def own_dataset(name: Run | str | Path) -> Dataset:
    """Open the data set that a run was trained on. No other kind of model names one."""
    run = name if isinstance(name, Run) else Run(Path(name))
    require(
        run.exists, f"{run.path} is not a run: it has no run.json. For an export or a published model, add --data DATA."
    )
    return dataset_of([run], None)


def _listeners(opened: OpenedModel) -> list[str]:
    """Identify the listeners that have shaped the model's weights, so that none passes for an independent judge."""
    model = opened.model
    listeners = list(model.listener_lineage)
    if model.listens:
        listeners += model.identity(opened.run) if opened.run else [model.fingerprint]
    return listeners


def _complete_origin(origin: dict[str, str], opened: OpenedModel, dataset: Dataset, split: str) -> dict[str, str]:
    """Add the prompt, and what is known of the model's training data, to the origin of its predictions."""
    origin = origin | {"weights": opened.model.fingerprint}  # A copy that reads other categories has other weights.
    if opened.prompt:
        origin["decoding"] += f"-prompt{digest(opened.prompt)[:6]}"
    if run := opened.run:
        if stored_split(run, dataset, split) != split:
            origin["trained_on"] = f"{run.data_path().name}@{run.record()['fingerprints']['dataset']}"
        if seen := count_trained_photos(run, dataset, dataset.split(split)):
            origin["trained_photos"] = str(seen)
    elif opened.is_trained:
        origin["trained_on"] = UNKNOWN_TRAINING_DATA
    return origin


def _evaluate_listener(opened: OpenedModel, dataset: Dataset, split: str, device: str) -> Evaluation:
    """Score a listener on the references. It makes no predictions, and only a run stores the scores."""
    listener = TrainedListener.open(opened.path, device)
    if listener.opened.models[0].needs_features:
        fit_to_data(opened, dataset, split, device)  # This extracts them if they are missing.
    signed = score_listener(listener, dataset, dataset.split(split))
    if run := opened.run:
        file = run.scores_file(stored_split(run, dataset, split), REFERENCES)
        write_json(file, {"format": FORMAT, **signed.as_dict(), "weights": listener.model.fingerprint})
    return Evaluation(opened.path, dataset, split, Predictions({}), signed, listener)


def score_listener(listener: TrainedListener, dataset: Dataset, referents: Sequence[Referent]) -> SignedScores:
    """Compute the accuracies of a run's listener on the referents' references."""
    origin = {"decoding": REFERENCES, **model_inputs(listener.model, listener.features(dataset), referents)}
    scores = {"referents": len(referents), **listener.accuracies(dataset, referents)}
    listener_fields = listener.signature_fields(dataset, referents, origin.get("photos"))
    return SignedScores(scores, signature(dataset, referents, origin) + listener_fields)
