"""`refgen train`: check everything, then hand the strategy to Lightning."""

import logging
import warnings
from contextlib import ExitStack

import torch

from refgen.features.hardware import keep_freed_memory
from refgen.files import locked
from refgen.metrics.scores import Scorer
from refgen.runs.checkpoint import load_checkpoint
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
    ".*smaller than the logging interval",
    ".*LeafSpec",
    ".*There is a wandb run already in progress",
)


def train(experiment: Experiment, scorer: Scorer) -> Run:
    """Train or resume. Nothing is written until every check has passed."""
    run, strategy = experiment.run, experiment.strategy
    options = trainer_options(experiment.trainer)
    data = ReferentData(experiment.data, experiment.speaker.max_length, experiment.seed)
    check_batch_counts(options, data)
    seed_model = open_seed_model(experiment)
    fingerprints = fingerprints_of(experiment, data, seed_model)
    require_usable(experiment, fingerprints)
    torch.manual_seed(experiment.seed)
    model = initial_model(experiment, data, seed_model)
    strategy.bind(model.speaker, data.context(scorer.meteor), experiment.optimizer)

    with locked(run.path), warnings.catch_warnings(), ExitStack() as cleanup:
        require_usable(experiment, fingerprints)  # another process may have begun a run here meanwhile
        for advice in _IGNORED_ADVICE:
            warnings.filterwarnings("ignore", advice)
        last = load_checkpoint(run.last) if run.last.exists() else None
        epochs_done, step = (last["epoch"] + 1, last["global_step"]) if last else (0, None)
        del last
        checkpoints = Checkpoints(run, model, experiment.validation.patience)
        health = Health(strategy)
        validation = ValidationScores(experiment.validation, data, scorer, health, checkpoints.on_cider)
        trainer = build_trainer(options, run, [EpochSeeds(experiment.seed), health, validation, checkpoints])
        metrics = MetricsFile(run, step)
        finished = step is not None and (
            checkpoints.out_of_patience(epochs_done)
            or 0 <= (trainer.max_epochs or 0) <= epochs_done
            or 0 <= trainer.max_steps <= step
        )
        if finished and run.best.exists():
            log.info("%s has finished training, after %d epochs.", run.path, epochs_done)
            return run

        record_start(experiment, fingerprints, device=trainer.strategy.root_device.type, precision=trainer.precision)
        if experiment.validation.meteor:
            scorer.start()
        trainer.loggers = [metrics]
        cleanup.callback(metrics.save)
        if wandb := start_wandb(experiment.wandb, run, flatten(experiment.settings)):
            trainer.loggers = [metrics, wandb]
            cleanup.push(lambda failure, *_: wandb.experiment.finish(exit_code=int(failure is not None)))
        log.info(
            "%s %s on %s with %s features: %s referents, %s words, %s, %s.",
            f"Resuming after epoch {epochs_done}:" if step else "Training",
            *(run.path, data.dataset.label, data.cache.backbone, f"{len(data.train):,}"),
            *(f"{len(data.vocabulary.words):,}", trainer.strategy.root_device, trainer.precision),
        )
        keep_freed_memory()
        if seed_model and step is None:
            trainer.validate(strategy, datamodule=data, verbose=False)
        trainer.fit(strategy, datamodule=data, ckpt_path=run.last if step else None)
        if validation.last_step != trainer.global_step:  # it stopped between validations
            health.epochs = health.epochs or epochs_done
            trainer.validate(strategy, datamodule=data, verbose=False)
        log.info(
            "Best validation CIDEr: %.3f, at epoch %g.",
            checkpoints.best_cider,
            round(checkpoints.best_epoch, 2),
        )
    return run
