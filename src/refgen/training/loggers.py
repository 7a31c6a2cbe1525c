"""Where logged values go: `metrics.csv` always, and W&B when it is switched on."""

import csv
import io
import logging
import time
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger, WandbLogger

from refgen.errors import first_line
from refgen.files import write_text
from refgen.runs.folder import Run
from refgen.training.settings import WandbConfig

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 10


def log_values(trainer: Trainer, values: Mapping[str, Any], epochs: float) -> None:
    """Log at the current number of optimiser steps, which is `epochs` passes over the training split."""
    for logger in trainer.loggers:
        logger.log_metrics({"epoch": round(epochs, 3), **values}, step=trainer.global_step)


class MetricsFile(Logger):
    """`metrics.csv`, one row for each logged step. Lightning's CSV logger would erase it on resuming."""

    def __init__(self, run: Run, resumed_step: int | None) -> None:
        super().__init__()
        self._path, self._written = run.metrics_file, time.monotonic()
        # Steps after the checkpoint will be run, and logged, again.
        self._rows: dict[int, dict[str, Any]] = {}
        if resumed_step is not None:
            self._rows = {int(row["step"]): row for row in run.metrics() if int(row["step"]) <= resumed_step}

    @property
    def name(self) -> str:
        return "metrics"

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._rows.setdefault(step or 0, {"step": step or 0}).update(metrics)
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.save()

    def save(self) -> None:
        if not self._rows:
            return
        columns = sorted({key for row in self._rows.values() for key in row} - {"step", "epoch"})
        text = io.StringIO()
        writer = csv.DictWriter(text, ["step", "epoch", *columns], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for _, row in sorted(self._rows.items()))
        write_text(self._path, text.getvalue())
        self._written = time.monotonic()


def start_wandb(config: WandbConfig, run: Run, settings: dict[str, Any]) -> WandbLogger | None:
    """A started W&B run. Nothing waits for a login, and a failure to connect leaves it offline."""
    if config.mode == "disabled":
        return None
    import wandb

    def start(mode: Any) -> WandbLogger:
        experiment = wandb.init(
            mode=mode,
            id=run.record()["id"],
            resume="allow" if mode == "online" else None,
            dir=run.path,
            project=config.project,
            entity=config.entity,
            group=config.group,
            name=config.name or run.path.name,
            config=settings,
        )
        experiment.define_metric("*", step_metric="trainer/global_step", step_sync=True)
        return WandbLogger(experiment=experiment)

    if config.mode == "online":
        try:
            if wandb.api.api_key:
                return start("online")
            cause = "there is no key; run wandb login"
        except wandb.Error as error:
            cause = first_line(error)
        log.warning("W&B cannot go online (%s). Logging offline, for wandb sync %s/wandb/*", cause, run.path)
    return start("offline")
