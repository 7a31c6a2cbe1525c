"""Whether a run has nothing left to do, found without loading its training data."""

from refgen.data.dataset import Dataset
from refgen.features.cache import FeatureCache
from refgen.training.checkpoints import Checkpoints
from refgen.training.experiment import Experiment
from refgen.training.record import conflicts
from refgen.training.seed_model import open_seed_model

# `train` lets these change on resuming. Where runs are built on one another or compared, they are part of the result.
BUDGET = (
    "validation.patience",
    *(f"trainer.{name}" for name in ("max_epochs", "min_epochs", "max_steps", "min_steps", "precision")),
)


def has_finished(experiment: Experiment) -> bool:
    """False also for another experiment's folder, which `train` then refuses by name."""
    run, limits = experiment.run, experiment.trainer
    if not (run.begun and run.last.exists()):
        return False
    checkpoints = Checkpoints(run, None, experiment.validation.patience)  # type: ignore[arg-type]
    if not checkpoints.limit_reached(limits["max_epochs"], limits["max_steps"]):
        return False
    dataset = Dataset.open(experiment.data.path)
    fingerprints: dict[str, str | None] = {
        "dataset": dataset.fingerprint,
        "features": FeatureCache.open(dataset, experiment.data.backbone).fingerprint,
    }
    if seed_model := open_seed_model(experiment):
        fingerprints["seed_model"] = seed_model.fingerprint
    return not conflicts(experiment, fingerprints)
