"""How far a run has come, as its checkpoints tell it."""

import math
from dataclasses import dataclass
from typing import Any

from refgen.errors import require
from refgen.runs.checkpoint import load_checkpoint
from refgen.runs.folder import Run

CRITERIA = {"cider": "CIDEr", "listener_accuracy": "listener accuracy"}
"""What the best checkpoint is chosen by: the first of these that the model has."""


@dataclass
class Progress:
    """The best score lives in `best.ckpt` alone, so the two files cannot disagree after a kill between them."""

    step: int = 0
    epochs: float = 0
    """Passes over the training split. It is whole at an epoch's end only."""
    validated_epoch: float = 0
    best_score: float = -math.inf
    best_epoch: float = math.inf
    best_step: int | None = None
    row: dict[str, Any] | None = None
    """The row of `metrics.csv` for `step`, as it was when `last.ckpt` was written. Format 1 does not say."""
    validated: bool = False
    """Whether `metrics.csv` has the validation of `step`."""

    @classmethod
    def of(cls, run: Run) -> "Progress":
        best, last = (load_checkpoint(path, lazily=True) if path.exists() else {} for path in (run.best, run.last))
        rows, step = run.metrics(), last.get("global_step", 0)
        require(
            last or all(float(row.get("epoch", 0)) <= 1 for row in rows),
            f"{run.last} is missing, so {run.path} cannot resume, and starting again would overwrite it. "
            "Restore the file, or use a new --out. The run can still be evaluated.",
        )
        return cls(
            step,
            last.get("epochs", last.get("epoch", -1) + 1),
            last.get("validated_epoch", 0),
            next((best[key] for key in CRITERIA if key in best), -math.inf),
            best.get("epoch", math.inf),
            best.get("global_step"),
            last.get("row"),
            bool(best) and any(int(row["step"]) == step and f"val/{key}" in row for row in rows for key in CRITERIA),
        )
