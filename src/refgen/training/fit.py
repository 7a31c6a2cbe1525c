"""`refgen train`: check everything, then hand the strategy to Lightning."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from pytorch_lightning import Trainer

from refgen.errors import Terminated
from refgen.features.hardware import keep_freed_memory
from refgen.files import locked
from refgen.metrics.scores import Scorer
from refgen.runs.folder import Run
from refgen.training.checkpoints import Checkpoints
from refgen.training.datamodule import ReferentData
from refgen.training.experiment import Experiment
from refgen.training.health import EpochSeeds, Health
from refgen.training.loggers import MetricsFile, start_wandb
from refgen.training.parser import flatten
from refgen.training.record import fingerprints_of, record_start, require_usable
from refgen.training.seed_model import initial_model, open_seed_model
from refgen.training.trainer import build_trainer, check_batch_counts, trainer_options
from refgen.training.validation import ValidationScores

log = logging.getLogger(__name__)

# Lightning's advice about things that refgen does on purpose.
_IGNORED_ADVICE = (
    ".*in eval mode at the start",
    ".*smaller than the logging interval",
    ".*LeafSpec",
    ".*There is a wandb run already in progress",
)


def train(experiment: Experiment, scorer: Scorer) -> Run:
    """Train or resume. Nothing is written until every check has passed."""
    run, strategy = experiment.run, experiment.strategy
    options = trainer_options(experiment.trainer)
    data = ReferentData(
        experiment.data, experiment.speaker.max_length, experiment.seed, experiment.speaker.neighbour_blocks
    )
    check_batch_counts(options, data)
    seed_model = open_seed_model(experiment)
    fingerprints = fingerprints_of(experiment, data, seed_model)
    require_usable(experiment, fingerprints)
    torch.manual_seed(experiment.seed)
    model = initial_model(experiment, data, seed_model, data.context(scorer.meteor))

    with locked(run.path), warnings.catch_warnings(), ExitStack() as cleanup:
        require_usable(experiment, fingerprints)  # another process may have begun a run here meanwhile
        for advice in _IGNORED_ADVICE:
            warnings.filterwarnings("ignore", advice)
        checkpoints = Checkpoints(run, model, experiment.validation.patience)
        epochs, step = checkpoints.resumed_epochs, checkpoints.resumed_step
        if limit := checkpoints.limit_reached(options["max_epochs"], options["max_steps"]):
            log.info("%s has finished training: %s ended it after %d epochs.", run.path, limit, epochs)
            return run

        health = Health(strategy, epochs)
        validation = ValidationScores(experiment.validation, data, model, scorer, health, checkpoints.on_scores)
        trainer = build_trainer(options, run, [EpochSeeds(experiment.seed), health, validation, checkpoints])
        device, metrics = trainer.strategy.root_device, MetricsFile(run, step)
        record_start(experiment, fingerprints, device=device.type, precision=trainer.precision)
        if experiment.validation.meteor and model.speaks:
            scorer.start()
        trainer.loggers = [metrics]
        cleanup.callback(metrics.save)
        if wandb := start_wandb(experiment.wandb, run, flatten(experiment.settings)):
            trainer.loggers = [metrics, wandb]
            cleanup.push(lambda failure, *_: wandb.experiment.finish(exit_code=int(failure is not None)))
        log.info(
            f"{f'Resuming after epoch {epochs}:' if step else 'Training'} {run.path} on {data.dataset.label} with "
            f"{data.cache.backbone} features: {len(data.train):,} referents, {len(data.vocabulary.words):,} words, "
            f"{device}, {trainer.precision}."
        )
        keep_freed_memory()
        if seed_model and step is None:
            with _signals_reported(trainer):
                trainer.validate(strategy, datamodule=data, verbose=False)
        with _signals_reported(trainer):
            trainer.fit(strategy, datamodule=data, ckpt_path=run.last if step else None)
        if validation.last_step != trainer.global_step:  # it stopped between validations
            with _signals_reported(trainer):
                trainer.validate(strategy, datamodule=data, verbose=False)
        log.info(
            "Best validation %s: %.3f, at epoch %g.",
            checkpoints.label,
            checkpoints.best_score,
            round(checkpoints.best_epoch, 2),
        )
    return run


@contextmanager
def _signals_reported(trainer: Trainer) -> Iterator[None]:
    """Lightning answers a signal with a silent exit, and SIGTERM with status 0, which scripts take for success."""
    try:
        yield
    except SystemExit:
        if trainer.received_sigterm:
            raise Terminated from None
        if trainer.interrupted:
            raise KeyboardInterrupt from None
        raise
    if trainer.received_sigterm:
        raise Terminated
