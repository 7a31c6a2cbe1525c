"""`refgen train`: checks everything, then hands the strategy to Lightning."""

import logging
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning_fabric.plugins.environments import ClusterEnvironment
from pytorch_lightning import Callback, Trainer

from refgen.config.experiment import Experiment
from refgen.config.monitor import monitors_reward
from refgen.features.hardware import keep_freed_memory, limit_threads
from refgen.locks import Busy, locked
from refgen.metrics.background import BackgroundScorer
from refgen.metrics.scores import Scorer
from refgen.runs.backbone import keep_backbone
from refgen.runs.folder import MONITORED_REWARD
from refgen.runs.status import Status, recording_status
from refgen.runs.train_overlap import record_photos, warn_of_trained_photos
from refgen.training.advice import warn_after, warn_before
from refgen.training.assembly import Assembly, assemble, require_usable
from refgen.training.backlog import Backlog
from refgen.training.callbacks.checkpoints import Checkpoints
from refgen.training.callbacks.randomness import RandomState
from refgen.training.callbacks.same_rewards import SameRewards
from refgen.training.callbacks.time_left import TimeLeft
from refgen.training.callbacks.train_metrics import TrainMetrics
from refgen.training.callbacks.validation import ValidationScores, scores_in_background
from refgen.training.capture import CapturedStep, should_capture
from refgen.training.datamodule import ReferentData
from refgen.training.distributed.environment import cluster_environment, join_ranks, started_as_rank
from refgen.training.distributed.launch import launch
from refgen.training.distributed.process_group import ProcessGroup
from refgen.training.distributed.sharding import FSDP, require_shardable, shard_frozen_layers
from refgen.training.loggers import MetricsFile
from refgen.training.needs import announce_needs
from refgen.training.progress import Limits, Progress
from refgen.training.record import record_start
from refgen.training.signals import StopRequests
from refgen.training.trainer import batches_used, build_trainer, count_steps, layout, trainer_options
from refgen.training.validation_reward import ValidationReward
from refgen.training.wandb_run import WandbRun

log = logging.getLogger(__name__)

# Lightning's advice about things that refgen does on purpose.
_IGNORED_ADVICE = (
    ".*in eval mode at the start",
    ".*smaller than the logging interval",
    ".*LeafSpec",
    ".*checkpoint that ended before the epoch ended",
    ".*`srun` command is available",
)
_SECONDS_BETWEEN_ATTEMPTS = 1.0


def train(experiment: Experiment, scorer: Scorer, *, wait: bool = False) -> None:
    """Train or resume. Nothing is written until every check has passed.

    Args:
        experiment: The run's settings.
        scorer: Scores the validation's expressions.
        wait: Wait for another process that is writing the run. Otherwise such a process is an error.
    """
    experiment.require_data()
    with warnings.catch_warnings():
        for advice in _IGNORED_ADVICE:
            warnings.filterwarnings("ignore", advice)
        options = trainer_options(experiment.trainer)
        devices, nodes = layout(options)
        requests = StopRequests()
        with requests.listening():
            if devices * nodes > 1 and not started_as_rank():
                launch(partial(_train_as_rank, experiment.with_settings({}), wait), devices, nodes, requests)
                return
            with cluster_environment(devices, nodes) as environment:
                trainer, assembly = _set_up(experiment, options, environment, scorer)
                _train_under_lock(experiment, assembly, trainer, scorer, requests, wait)


def _train_as_rank(experiment: Experiment, wait: bool) -> None:
    with Scorer() as scorer:
        train(experiment, scorer, wait=wait)


def _set_up(
    experiment: Experiment, options: dict[str, Any], environment: ClusterEnvironment, scorer: Scorer
) -> tuple[Trainer, Assembly]:
    """Build the Trainer, the data and the model, check that they fit each other, and meet the other ranks."""
    trainer = build_trainer(options, experiment.run, environment)
    trainer.accelerator.setup_device(trainer.strategy.root_device)  # Otherwise "cuda" would mean the first GPU.
    limit_threads()
    if experiment.speaker.kind == "pretrained":
        announce_needs(experiment, trainer.precision, trainer.world_size)
    assembly = assemble(experiment, scorer, trainer.precision)
    require_shardable(experiment.trainer["strategy"], assembly.model.speaker)
    batch_counts = batches_used(options, assembly.data)
    assembly.data.validation_batches = batch_counts["val"]
    experiment.strategy.steps = count_steps(options, batch_counts["train"])
    experiment.optimizer.check(experiment.strategy.steps)
    assembly.data.ranks = join_ranks(trainer)
    return trainer, assembly


def _train_under_lock(
    experiment: Experiment, assembly: Assembly, trainer: Trainer, scorer: Scorer, requests: StopRequests, wait: bool
) -> None:
    """Lock the run's folder and, unless the run has finished, train it and record how that ends."""
    ranks = assembly.data.ranks
    with ExitStack() as cleanup:
        ranks.on_first(lambda: require_usable(experiment, assembly.fingerprints))
        _lock_for_all(ranks, experiment.run.path, wait, cleanup)
        progress = ranks.on_first(lambda: _begin(experiment, assembly, trainer))
        if progress is not None:
            if ranks.first:
                final_status = partial(_final_status, experiment, progress, requests)
                cleanup.enter_context(recording_status(experiment.run, final_status))
            _fit(experiment, assembly, trainer, progress, scorer, requests, cleanup)
    ranks.gather(None)  # No rank goes on until the first has written everything.


def _lock_for_all(ranks: ProcessGroup, folder: Path, wait: bool, cleanup: ExitStack) -> None:
    """Have the first rank lock the folder. It reports each attempt, since ranks give up after half an hour."""

    def attempt() -> bool:
        try:
            cleanup.enter_context(locked(folder))
        except Busy:
            if not wait:
                raise
            return False
        return True

    if not ranks.on_first(attempt):
        log.info("Waiting for the process that is writing %s.", folder)
        while not ranks.on_first(attempt):
            time.sleep(_SECONDS_BETWEEN_ATTEMPTS)


def _begin(experiment: Experiment, assembly: Assembly, trainer: Trainer) -> Progress | None:
    """Record this start and return the run's progress, or None if it has finished. Hold the folder's lock."""
    run = experiment.run
    data = assembly.data
    require_usable(experiment, assembly.fingerprints)  # Another process may have begun a run here meanwhile.
    run.remove_partials()
    if experiment.resumes_as_stored and experiment.seed_run:
        log.info("%s keeps the seed model that it began with, %s.", run.path, experiment.seed_run.path)
    progress = Progress.of(run)
    if limit := Limits.of(experiment).finished(progress):
        log.info("%s has finished training: %s ended it after %g epochs.", run.path, limit, round(progress.epochs, 2))
        return None

    record_start(experiment, assembly.fingerprints, trainer)
    keep_backbone(run, data.dataset, data.cache, experiment.seed_run)
    record_photos(run, data.dataset, experiment.seed_run)
    warn_of_trained_photos(run, data.dataset, data.val.referents)
    if assembly.model.speaks and not progress.step:
        pretrained = assembly.seeded or bool(assembly.model.speaker.config.model)
        warn_before(experiment, data, pretrained)
    return progress


def _final_status(experiment: Experiment, progress: Progress, requests: StopRequests) -> Status:
    """Tell how a training that raised no error has ended."""
    if requests.received:
        return Status("stopped", "a signal", progress.step)
    has_time_limit = bool(experiment.settings["trainer"]["max_time"])
    limit = Limits.of(experiment).reached(progress, out_of_time=has_time_limit)
    if limit is None or limit == "trainer.max_time":
        return Status("stopped", limit or "", progress.step)
    return Status("finished", limit, progress.step)


def _fit(
    experiment: Experiment,
    assembly: Assembly,
    trainer: Trainer,
    progress: Progress,
    scorer: Scorer,
    requests: StopRequests,
    cleanup: ExitStack,
) -> None:
    """Attach the callbacks and the loggers, and train."""
    strategy = experiment.strategy
    data = assembly.data
    checkpoints, validation = _attach_callbacks(experiment, assembly, trainer, progress, scorer, requests, cleanup)
    _adapt_to_devices(experiment, trainer, data.ranks)
    if data.ranks.first:
        validation.start_meteor()
        _attach_loggers(experiment, trainer, checkpoints, validation, cleanup)
    cleanup.push(checkpoints.backlog.flush_at_exit)  # It is pushed last, so it runs before the loggers close.
    _announce(experiment, data, progress, trainer)

    keep_freed_memory()
    if assembly.seeded and not progress.step:
        trainer.validate(strategy, datamodule=data, verbose=False)
    trainer.fit(strategy, datamodule=data, ckpt_path=experiment.run.last if progress.step else None)

    # A signal that came after the ranks last conferred may not have reached all of them.
    (signalled,) = data.ranks.anywhere([bool(requests.received)], trainer.strategy.root_device)
    if signalled:
        return
    if validation.last_step != trainer.global_step:  # Training stopped between two validations.
        trainer.validate(strategy, datamodule=data, verbose=False)
    checkpoints.backlog.flush()
    best_epoch = round(progress.best_epoch, 2)
    log.info("Best validation %s: %.3f, at epoch %g.", checkpoints.label, progress.best_score, best_epoch)
    if data.ranks.first:
        warn_after(experiment, data, progress.best_row)


def _attach_callbacks(
    experiment: Experiment,
    assembly: Assembly,
    trainer: Trainer,
    progress: Progress,
    scorer: Scorer,
    requests: StopRequests,
    cleanup: ExitStack,
) -> tuple[Checkpoints, ValidationScores]:
    """Build every callback and give it to the Trainer. Returns the two that are needed again."""
    strategy = experiment.strategy
    data = assembly.data
    backlog = Backlog()
    train_metrics = TrainMetrics(strategy, progress.epochs, data.ranks, backlog)
    checkpoints = Checkpoints(
        run=experiment.run,
        model=assembly.model,
        progress=progress,
        limits=Limits.of(experiment),
        minutes=experiment.checkpoints.minutes,
        train_metrics=train_metrics,
        requests=requests,
        ranks=data.ranks,
        metrics=MetricsFile(experiment.run, progress),
        backlog=backlog,
        criterion=progress.criterion or _criterion(experiment),  # A run that resumes keeps its criterion.
    )
    data.should_continue = checkpoints.should_continue

    validation_scorer: Scorer | BackgroundScorer = scorer
    if assembly.model.speaks and scores_in_background(experiment, trainer):
        validation_scorer = cleanup.enter_context(BackgroundScorer(experiment.validation.meteor))
    reward = ValidationReward.of(strategy, data, is_monitored=checkpoints.criterion == MONITORED_REWARD)
    validation = ValidationScores(experiment.validation, data, assembly.model, validation_scorer, checkpoints, reward)

    callbacks: list[Callback] = [
        RandomState(experiment.seed, data.ranks, trainer.strategy.root_device),
        SameRewards(strategy._judges),
        train_metrics,
        validation,
        *trainer.callbacks,  # type: ignore[attr-defined]
        checkpoints,  # It goes last, so that it saves the others' state when that is at rest.
    ]
    if not trainer.progress_bar_callback:
        callbacks.insert(0, TimeLeft(strategy.steps, checkpoints.limits))
    trainer.callbacks = callbacks  # type: ignore[attr-defined]
    return checkpoints, validation


def _criterion(experiment: Experiment) -> str:
    """Name the one of `CRITERIA` that is to choose a new run's best checkpoint."""
    if monitors_reward(experiment.validation.monitor, experiment.strategy):
        return MONITORED_REWARD
    return "cider" if experiment.strategy.speaks else "listener_accuracy"


def _adapt_to_devices(experiment: Experiment, trainer: Trainer, ranks: ProcessGroup) -> None:
    """Give the strategy its rank, and shard or capture it where the settings ask for that."""
    strategy = experiment.strategy
    strategy.set_rank(ranks.rank, ranks.size)
    if experiment.trainer["strategy"] == FSDP and ranks.size > 1:
        shard_frozen_layers(strategy, trainer.strategy.root_device, ranks.size)
    if should_capture(experiment, trainer):
        strategy.captured_step = CapturedStep(strategy)


def _attach_loggers(
    experiment: Experiment, trainer: Trainer, checkpoints: Checkpoints, validation: ValidationScores, cleanup: ExitStack
) -> None:
    """Log to `metrics.csv` and, unless it is disabled, to W&B. `cleanup` closes both."""
    metrics = checkpoints.metrics
    trainer.loggers = [metrics]
    cleanup.callback(metrics.save)
    if experiment.wandb.mode == "disabled":
        return
    wandb = WandbRun(experiment, metrics.rows())
    trainer.loggers = [metrics, wandb]
    validation.on_examples = wandb.log_examples

    def finish_wandb(failure: type[BaseException] | None, *_: object) -> None:
        stopped = bool(checkpoints.requests.received)
        wandb.finish(checkpoints.progress.best_row, failed=failure is not None, stopped=stopped)

    cleanup.push(finish_wandb)


def _announce(experiment: Experiment, data: ReferentData, progress: Progress, trainer: Trainer) -> None:
    """Log one line on what is trained, and where."""
    opening = "Training"
    if progress.step:
        opening = f"Resuming after epoch {round(progress.epochs, 2):g}, at step {progress.step}:"
    device = trainer.strategy.root_device
    devices = str(device) if trainer.world_size == 1 else f"{trainer.world_size} × {device.type}"
    log.info(
        "%s",
        f"{opening} {experiment.run.path} on {data.dataset.label} with {data.cache.backbone} features: "
        f"{len(data.train):,} referents, {len(data.vocabulary.words):,} words, {devices}, {trainer.precision}.",
    )
