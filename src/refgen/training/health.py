"""Logs the values that a strategy tracks, and stops a run that is no longer finite."""

import math
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from refgen.errors import RefgenError
from refgen.strategies import Strategy
from refgen.training.datamodule import epoch_seed
from refgen.training.loggers import log_values


class EpochSeeds(Callback):
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            torch.manual_seed(epoch_seed(self._seed, trainer.current_epoch, stream=1))


class Health(Callback):
    """Reads values back from the device at logging steps only, and before anything is validated or saved."""

    def __init__(self, strategy: Strategy, epochs: float) -> None:
        self._strategy = strategy
        self.epochs = epochs
        """Passes over the training split so far."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        done, group = batch_idx + 1, trainer.accumulate_grad_batches
        self.epochs = trainer.current_epoch + done / trainer.num_training_batches
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        due = every > 0 and done % group == 0 and (trainer.global_step + 1) % every == 0
        self._strategy.logging_step = due or done == trainer.num_training_batches
        self._rate = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._strategy.logging_step:
            self._log(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer)

    def _log(self, trainer: Trainer) -> None:
        if not (tracked := self._strategy.take_tracked()):
            return
        log_values(
            trainer,
            {f"train/{key}": value for key, value in (tracked | {"lr": self._rate}).items()},
            self.epochs,
        )
        trainer.progress_bar_metrics["loss"] = tracked.get("loss", math.nan)
        if not math.isfinite(tracked.get("loss", 0)):
            raise _diverged(trainer, f"The loss is {tracked['loss']}")

    def _check(self, trainer: Trainer) -> None:
        self._log(trainer)
        if not all(parameter.isfinite().all() for parameter in self._strategy.parameters()):
            raise _diverged(trainer, "The weights are no longer finite")


def _diverged(trainer: Trainer, what: str) -> RefgenError:
    return RefgenError(
        f"{what} by step {trainer.global_step}, so training of {trainer.default_root_dir} stopped. Its checkpoints "
        "are from before that. Try a new run with a lower --optimizer.lr or with --trainer.gradient_clip_val 1."
    )
