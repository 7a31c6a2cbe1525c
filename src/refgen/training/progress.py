"""Reads from a run's checkpoints how far it has come, and decides when it ends."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytorch_lightning.callbacks import Timer

from refgen.config.experiment import Experiment
from refgen.errors import require
from refgen.runs.checkpoint import is_own_best, load_checkpoint
from refgen.runs.folder import CRITERIA, Run, criterion
from refgen.runs.migration.resuming import upgrade_progress
from refgen.strategies.optimizer import Steps


@dataclass
class Progress:
    """The state of a run. The best score lives in `best.ckpt` alone, so a kill cannot make two files disagree."""

    step: int = 0
    epochs: float = 0
    """Passes over the training split. It is a whole number only at an epoch's end."""
    validated_epoch: float = 0
    """The value of `epochs` at the latest validation."""
    criterion: str | None = None
    """The one of `CRITERIA` that has chosen `best.ckpt`, if there is one."""
    best_score: float = -math.inf
    best_epoch: float = math.inf
    best_row: dict[str, Any] = field(default_factory=dict)
    """The `step`, `epoch` and `val/*` values of `best.ckpt`."""
    logged_rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The rows of `metrics.csv` that a stop may have added to, by step, as `last.ckpt` remembers them."""
    validated: bool = False
    """Whether `metrics.csv` has the validation of `step`."""

    @property
    def best_step(self) -> int | None:
        """The step of `best.ckpt`, if there is one."""
        return int(self.best_row["step"]) if self.best_row else None

    @classmethod
    def of(cls, run: Run) -> "Progress":
        """Read a run's progress, and refuse one that has lost a checkpoint."""
        # The metrics are read first, so that they are never ahead of the checkpoints while training goes on.
        best_logged_row = run.best_row()
        rows = {int(row["step"]): row for row in run.metrics()}
        best = _load_if_exists(run.best)
        last = _load_if_exists(run.last)
        _require_last(run, last, rows)
        _require_best(run, best, best_logged_row, rows)
        upgrade_progress(best, last, rows)

        progress = cls()
        if last:
            progress.step = last["global_step"]
            progress.epochs = last["epochs"]
            progress.validated_epoch = last["validated_epoch"]
            progress.logged_rows = dict(last["earlier_rows"])
            if "row" in last:
                progress.logged_rows[progress.step] = last["row"]
        if key := _criterion_key(best):
            progress.criterion = key
            progress.best_score = best[key]
            progress.best_epoch = best["epoch"]
            progress.best_row = best["row"]
        progress.validated = bool(best) and criterion(rows.get(progress.step, {})) is not None
        return progress


def _load_if_exists(path: Path) -> dict[str, Any]:
    return load_checkpoint(path, lazily=True) if path.exists() else {}


def _criterion_key(best: dict[str, Any]) -> str | None:
    """Name the score by which `best.ckpt` was chosen, if it holds one."""
    return next((key for key in CRITERIA if key in best), None)


def _require_last(run: Run, last: dict[str, Any], rows: dict[int, dict[str, Any]]) -> None:
    """Refuse a run that has no `last.ckpt` and has logged more than its first epoch."""
    require(
        last or not run.has_results or all(float(row.get("epoch", 0)) <= 1 for row in rows.values()),
        f"{run.last} is missing, so {run.path} cannot resume, and starting again would overwrite it. "
        "Restore the file, or use a new --out. The run can still be evaluated.",
    )


def _require_best(
    run: Run, best: dict[str, Any], best_logged_row: dict[str, Any], rows: dict[int, dict[str, Any]]
) -> None:
    """Refuse a `best.ckpt` that is missing or is not the one whose validation `metrics.csv` holds."""
    if not best_logged_row:
        return
    key = _criterion_key(best)
    score = best[key] if key else -math.inf
    logged_score = criterion(rows.get(best.get("global_step", -1), {}))
    agrees_with_metrics = score >= (criterion(best_logged_row) or 0) and logged_score in (score, None)
    require(
        agrees_with_metrics and is_own_best(run, best),
        f"{run.best} {'was replaced' if best else 'is missing'}, so {run.path} has lost its best weights, those "
        f"of step {best_logged_row.get('step')}. Restore the file, or move the folder away to train again.",
    )


@dataclass(frozen=True)
class Limits:
    """When a run ends. Left to Lightning, these would make it resume with an empty epoch, or no time."""

    max_epochs: int | None
    min_epochs: int | None
    max_steps: int
    min_steps: int | None
    patience: int | None
    seconds: float | None
    """Counted from each start, as a cluster's limit is."""

    @classmethod
    def of(cls, experiment: Experiment) -> "Limits":
        """Read the limits from an experiment's settings."""
        trainer = experiment.settings["trainer"]
        return cls(
            max_epochs=trainer["max_epochs"],
            min_epochs=trainer["min_epochs"],
            max_steps=trainer["max_steps"],
            min_steps=trainer["min_steps"],
            patience=experiment.settings["validation"]["patience"],
            seconds=Timer(trainer["max_time"]).time_remaining(),
        )

    def reached(self, progress: Progress, out_of_time: bool = False) -> str | None:
        """Name the setting that ends training here, if one does. `out_of_time` says that `seconds` have passed."""
        if self.max_epochs is not None and 0 <= self.max_epochs <= progress.epochs:
            return "trainer.max_epochs"
        if progress.epochs < (self.min_epochs or 0) or progress.step < (self.min_steps or 0):
            return None
        at_epoch_end = progress.epochs % 1 == 0
        unimproved_epochs = progress.validated_epoch - progress.best_epoch
        if self.patience is not None and at_epoch_end and unimproved_epochs >= self.patience:
            return "validation.patience"
        if 0 <= self.max_steps <= progress.step:
            return "trainer.max_steps"
        return "trainer.max_time" if out_of_time else None

    def last_step(self, steps: Steps) -> int | None:
        """Count the steps that a run takes at most, if its epochs or `max_steps` limit them."""
        if self.max_steps < 0:
            return steps.total
        limit = max(self.max_steps, self.min_steps or 0, (self.min_epochs or 0) * steps.per_epoch)
        return min(limit, steps.total or limit)

    def finished(self, progress: Progress) -> str | None:
        """Name the setting that ended a stored run for good. One that lacks its last validation has not ended."""
        return self.reached(progress) if progress.step and progress.validated else None
