"""Keeps `best.ckpt` and `last.ckpt`, and stops a run that no longer improves."""

import logging
import math
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from refgen.errors import require
from refgen.metrics.scores import Scores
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
        best, last = (load_checkpoint(path) if path.exists() else {} for path in (run.best, run.last))
        self._key, self.label = ("cider", "CIDEr") if model.speaks else ("listener_accuracy", "listener accuracy")
        self.best_score: float = best.get(self._key, -math.inf)
        self.best_epoch: float = best.get("epoch", math.inf)
        self.resumed_epochs: int = last.get("epoch", -1) + 1
        self.resumed_step: int | None = last.get("global_step")
        self._validated_epoch: float = last.get("validated_epoch", 0)
        require(
            last or all(float(row.get("epoch", 0)) <= 1 for row in run.metrics()),
            f"{run.last} is missing, so {run.path} cannot resume, and starting again would overwrite it. "
            "Restore the file, or use a new --out. The run can still be evaluated.",
        )

    def on_scores(self, trainer: Trainer, scores: Scores, epochs: float) -> None:
        self._validated_epoch, score = epochs, scores[self._key]
        assert score is not None
        if trainer.global_step > 0 and score > self.best_score:  # at step 0 it is the seed model's
            self._model.save(self._run.best, **{self._key: score}, epoch=epochs, global_step=trainer.global_step)
            self.best_score, self.best_epoch = score, epochs

    @property
    def _out_of_patience(self) -> bool:
        return self._patience is not None and self._validated_epoch - self.best_epoch >= self._patience

    def limit_reached(self, max_epochs: int | None, max_steps: int) -> str | None:
        """The setting that leaves a resumed run nothing to do, if one does."""
        if self.resumed_step is None or not self._run.best.exists():
            return None
        limits = {
            "validation.patience": self._out_of_patience,
            "trainer.max_epochs": max_epochs is not None and 0 <= max_epochs <= self.resumed_epochs,
            "trainer.max_steps": 0 <= max_steps <= self.resumed_step,
        }
        return next((name for name, reached in limits.items() if reached), None)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(refgen=self._model.card(), validated_epoch=self._validated_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in trainer.loggers:
            logger.save()  # first, so that no checkpoint is ahead of its metrics
        # An epoch cut short by a limit on steps or time is run again from its start when the run resumes.
        if trainer.fit_loop.epoch_loop.batch_progress.current.completed >= trainer.num_training_batches:
            trainer.save_checkpoint(self._run.last, weights_only=False)
        if self._out_of_patience:
            log.info(
                "Stopping: no better validation %s in %s epochs (validation.patience).", self.label, self._patience
            )
            trainer.should_stop = True
