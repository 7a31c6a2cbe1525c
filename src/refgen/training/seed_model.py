"""The weights that a run starts from."""

import logging
from dataclasses import replace

from refgen.errors import require
from refgen.models import Speaker
from refgen.runs.checkpoint import Model
from refgen.runs.folder import Run
from refgen.training.datamodule import ReferentData
from refgen.training.experiment import Experiment

log = logging.getLogger(__name__)


def open_seed_model(experiment: Experiment) -> Model | None:
    """The model to start from. A run that has a checkpoint of its own can do without it."""
    seed_run, resuming = experiment.seed_run, experiment.run.last.exists()
    gone = (
        seed_run and resuming and not seed_run.exists and experiment.run.config().get("init_from") == str(seed_run.path)
    )
    if seed_run is None or gone:
        if experiment.strategy.needs_seed_model and not resuming:
            log.warning(
                "No seed model is given, and from random weights %s learns little. "
                "Train mle first, and pass that run as --init_from.",
                type(experiment.strategy).__name__,
            )
        return None
    return Model.open(Run.open(seed_run.path))


def initial_model(experiment: Experiment, data: ReferentData, seed_model: Model | None) -> Model:
    speaker = Speaker(experiment.speaker, len(data.vocabulary), data.train.widths)
    if seed_model and (seed_run := experiment.seed_run):
        seed_model.require_features(data.cache, seed_run)
        require(
            seed_model.vocabulary.words == data.vocabulary.words,
            f"The seed model {seed_run.path} has another vocabulary ({len(seed_model.vocabulary.words):,} words) "
            f"than {data.dataset.path} gives ({len(data.vocabulary.words):,}). "
            "Use the data and data.min_count that it was trained with.",
        )
        theirs = replace(seed_model.speaker.config, dropout=speaker.config.dropout, engine=speaker.config.engine)
        for name, value in vars(theirs).items():
            require(
                value == getattr(speaker.config, name),
                f"speaker.{name} is {getattr(speaker.config, name)}, and the seed model {seed_run.path} has "
                f"{value}. Leave it unset to take the seed model's.",
            )
        speaker.load_state_dict(seed_model.speaker.state_dict())
    return Model(speaker, data.vocabulary, data.cache.backbone, data.cache.fingerprint)
