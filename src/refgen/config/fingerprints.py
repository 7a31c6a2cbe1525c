"""The identity of an experiment: its settings, and fingerprints of the data, weights and code that it starts from."""

from typing import Any

from refgen.config.components import (
    borrowed_names,
    borrowed_runs,
    components,
    constructor_parameters,
    flatten_components,
    imported_class,
    with_borrowed_runs,
)
from refgen.config.experiment import Experiment
from refgen.config.monitor import monitors_reward
from refgen.config.parser import SECTIONS
from refgen.config.plugins import code_fingerprint
from refgen.config.settings import DataConfig
from refgen.data.dataset import Dataset
from refgen.errors import require
from refgen.features.cache import FeatureCache, cache_folder
from refgen.features.freshness import current_inputs
from refgen.features.photo_keys import read_photo_keys
from refgen.files import digest
from refgen.identity import Identity, changed
from refgen.runs.checkpoint import Model
from refgen.runs.folder import Run
from refgen.runs.listeners import ListenerKind, open_listener, part_names
from refgen.runs.migration.results import complete_fingerprints

_BUDGET = (
    "validation.patience",
    "trainer.max_epochs",
    "trainer.min_epochs",
    "trainer.max_steps",
    "trainer.min_steps",
    "trainer.precision",
)
"""Settings that `refgen train` lets change on resuming. In a planned run they are part of the result."""
_FREE = (
    # The data, the models and the plugins may move, since they are held to their fingerprints.
    "out",
    "init_from",
    "plugins",
    "data.path",
    "data.backbone",
    "speaker.model",
    "speaker.red_box",
    "speaker.show",
    # These say how, where and for how long at a time the result is computed.
    "capture",
    "speaker.engine",
    "speaker.gradient_checkpointing",
    "validation.background",
    "trainer.max_time",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.strategy",
    "trainer.deterministic",
    "trainer.benchmark",
    # These say what is shown and stored.
    "format",
    "validation.meteor",
    "validation.samples",
    "wandb.",
    "checkpoints.",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.profiler",
    "trainer.detect_anomaly",
)
"""The settings that may always change, as prefixes of their names."""
_CHANGES = {
    "dataset": "data.path holds other annotations",
    "features": "data.backbone names other features",
    "inputs": "it was trained on other photos than the data set has now",
    "vocabulary": "the vocabulary differs",
    "seed_model": "it began with another seed model than init_from gives",
    "borrowed": "the listener or reinforcer that its strategy names has other weights or code",
    "listener_photos": "its listener was shown other photos than the data set has now",
    "code": "the code of its plugins has changed",
}
"""What it means when each fingerprint differs."""


def essential_settings(settings: dict[str, Any], with_budget: bool) -> dict[str, Any]:
    """Select the settings that change the result, under the names of their flags.

    Args:
        settings: Complete settings, as in `config.yaml`.
        with_budget: Also select those that limit the length of training, and its precision.
    """
    # A borrowed run may move too, so only the fact that there is one counts.
    without_folders = with_borrowed_runs(settings, ["a run" for _ in borrowed_runs(settings)])
    flat = flatten_components(without_folders)
    return {key: value for key, value in flat.items() if is_essential(key, with_budget)}


def is_essential(key: str, with_budget: bool) -> bool:
    """Check whether `essential_settings` selects the setting with the flag's name `key`."""
    if key in _BUDGET:
        return with_budget
    return not key.startswith(_FREE)


def stored_settings(run: Run) -> dict[str, Any]:
    """Read a run's settings, giving each that it lacks its default. The parser would import what they name."""
    settings = run.config()
    for name, section in SECTIONS.items():
        settings[name] = _plain_defaults(section) | settings.get(name, {})
    for component in list(components(settings.get("strategy"))):
        defaults = _plain_defaults(imported_class(component["class_path"]))
        component["init_args"] = defaults | (component.get("init_args") or {})
    return settings


def _plain_defaults(settings_class: type) -> dict[str, Any]:
    """Collect those defaults of a class's arguments that are text, a number or None."""
    defaults = {name: parameter.default for name, parameter in constructor_parameters(settings_class).items()}
    return {name: value for name, value in defaults.items() if isinstance(value, str | int | float | None)}


def data_fingerprints(path: str, backbone: str) -> dict[str, Any]:
    """Fingerprint the annotations and, once they are extracted, the features of the photos as they are now."""
    dataset = Dataset.open(path)
    if not FeatureCache.is_finished(cache_folder(dataset, backbone)):
        return {"dataset": dataset.fingerprint}
    cache = FeatureCache.open(dataset, backbone)
    inputs = current_inputs(dataset, backbone) or cache.inputs
    return {"dataset": dataset.fingerprint, "features": cache.fingerprint, "inputs": inputs}


def open_seed_model(experiment: Experiment) -> Model | None:
    """Open the model to start from. A run that resumes can do without the one that it began with."""
    run = experiment.run
    seed_run = experiment.seed_run
    if seed_run is None:
        return None
    began_from_it = run.last.exists() and run.config().get("init_from") == str(seed_run.path)
    if began_from_it and (experiment.resumes_as_stored or not seed_run.exists):
        return None
    return Model.open(Run.open(seed_run.path), experiment.speaker.model)


def fingerprints(experiment: Experiment, seed_model: Model | None) -> dict[str, Any]:
    """Fingerprint all that is known without loading the training data. `training/assembly.py` adds the rest.

    Args:
        experiment: It must name its data.
        seed_model: What `open_seed_model` gave for it.
    """
    experiment.require_data()
    identity = data_fingerprints(experiment.data.path, experiment.data.backbone)
    identity["code"] = experiment.code
    borrowed = borrowed_names(experiment.settings)
    if borrowed:
        identity["borrowed"] = digest(*map(_borrowed_fingerprint, borrowed))
    if any(ListenerKind.of(name) is not ListenerKind.RUN for name in borrowed):
        identity["listener_photos"] = _photos_fingerprint(Dataset.open(experiment.data.path))
    if seed_model:
        identity["seed_model"] = seed_model.fingerprint
    elif not experiment.seed_run:
        identity["seed_model"] = None
    return identity


def _borrowed_fingerprint(name: str) -> str:
    """Fingerprint a listener or reinforcer. For a user's class, the user's modules that it imports count too."""
    if ListenerKind.of(name) is ListenerKind.RUN:
        return Model.open(Run.open(name)).fingerprint
    fingerprint = open_listener(name).fingerprint
    classes = [part for part in part_names(name) if ListenerKind.of(part) is ListenerKind.PLUGIN]
    return digest(fingerprint, code_fingerprint([], classes) or "") if classes else fingerprint


def _photos_fingerprint(dataset: Dataset) -> str:
    """Fingerprint the photos, which a listener may read even where the speaker's backbone does not."""
    keys = read_photo_keys(dataset, dataset.images) if dataset.images else {}
    return digest(*(keys[image_id] for image_id in sorted(keys)))


def differences(experiment: Experiment, wanted: Identity, with_budget: bool = False) -> list[str]:
    """Say how the run in the experiment's folder differs from the experiment, with a phrase for each difference.

    Args:
        experiment: Its essential settings are compared with the run's.
        wanted: The fingerprints to compare with the run's.
        with_budget: Whether another length of training, or another precision, is a difference.
    """
    run = experiment.run
    before = essential_settings(stored_settings(run), with_budget)
    now = essential_settings(experiment.settings, with_budget)
    keys = [key for key in changed(before, now) if key != "validation.monitor"]
    if experiment.speaker.frozen_precision is None:  # A run keeps the one that it began with.
        keys = [key for key in keys if key != "speaker.frozen_precision"]
    in_settings = [f"{key} was {before[key]} and is now {now[key]}" for key in keys]
    if experiment.validation.monitor:  # Without one, a run keeps the criterion that it has.
        in_settings += _other_criterion(experiment)
    return in_settings + other_data(run, experiment.data, wanted)


def _other_criterion(experiment: Experiment) -> list[str]:
    """Say so if the run's best checkpoint was chosen by another score than the experiment's would be."""
    before = experiment.run.monitored()
    if not before:
        return []
    now = "reward" if monitors_reward(experiment.validation.monitor, experiment.strategy) else "cider"
    return [] if before == now else [f"validation.monitor was {before} and is now {now}"]


def other_data(run: Run, data: DataConfig, wanted: Identity) -> list[str]:
    """Say which of the `wanted` fingerprints the run does not have. `data` says where its data set is now."""
    stored = complete_fingerprints(run, Dataset.open(data.path)) if "inputs" in wanted else run.record()["fingerprints"]
    return [_CHANGES.get(key, f"what strategy.{key} holds has changed") for key in changed(stored, wanted)]


def require_same(experiment: Experiment, wanted: Identity, with_budget: bool = False) -> None:
    """Refuse a folder that holds the results of another experiment. The arguments are those of `differences`."""
    run = experiment.run
    if not run.has_results:
        return
    reasons = differences(experiment, wanted, with_budget)
    require(not reasons, f"{run.path} is another experiment: {'; '.join(reasons)}. Undo that, or use a new --out.")
