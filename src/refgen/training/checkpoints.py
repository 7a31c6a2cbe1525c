"""Keeps `best.ckpt` and `last.ckpt`, and stops a run that no longer improves."""

import logging
import math
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from refgen.runs.checkpoint import Model, load_checkpoint, save_checkpoint
from refgen.runs.folder import Run

log = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        save_checkpoint(Path(path), checkpoint)

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        return load_checkpoint(Path(path))


class Checkpoints(Checkpoint):
    """The best score lives in `best.ckpt` alone, so the two files cannot disagree after a kill between them."""

    def __init__(self, run: Run, model: Model, patience: int | None) -> None:
        self._run, self._model, self._patience = run, model, patience
        best = load_checkpoint(run.best) if run.best.exists() else {}
        self.best_cider: float = best.get("cider", -math.inf)
        self.best_epoch: float = best.get("epoch", math.inf)

    def on_cider(self, trainer: Trainer, cider: float, epochs: float) -> None:
        if trainer.global_step > 0 and cider > self.best_cider:  # at step 0 it is the seed model's
            self._model.save(self._run.best, cider=cider, epoch=epochs, global_step=trainer.global_step)
            self.best_cider, self.best_epoch = cider, epochs

    def out_of_patience(self, epochs: float) -> bool:
        return self._patience is not None and epochs - self.best_epoch >= self._patience

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["refgen"] = self._model.card()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in trainer.loggers:
            logger.save()  # first, so that no checkpoint is ahead of its metrics
        # An epoch cut short by a limit on steps or time is run again from its start when the run resumes.
        if trainer.fit_loop.epoch_loop.batch_progress.current.completed >= trainer.num_training_batches:
            trainer.save_checkpoint(self._run.last, weights_only=False)
        if self.out_of_patience(trainer.current_epoch + 1):
            trainer.should_stop = True
