"""Reports the progress of long epochs in a log that has no progress bar."""

import logging
import time
from typing import Any

from pytorch_lightning import Callback, Trainer
from tqdm import tqdm

from refgen.strategies.optimizer import Steps
from refgen.training.progress import Limits

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 120


class TimeLeft(Callback):
    """Logs an estimate of the time left whenever the log has been silent for two minutes."""

    def __init__(self, steps: Steps | None, limits: Limits) -> None:
        self._total_steps = limits.last_step(steps) if steps else None
        self._first_step: int | None = None

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Start the clock at the first step, since a strategy may spend minutes on other work before it."""
        if self._first_step is None:
            self._first_step = trainer.global_step
            self._started_at = time.monotonic()
            self._logged_at = self._started_at

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        """Count the validation's own line as a sign of life."""
        self._logged_at = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Log the estimate if one is due."""
        assert self._first_step is not None
        now = time.monotonic()
        step = trainer.global_step
        steps_taken = step - self._first_step
        if not self._total_steps or steps_taken <= 0 or now - self._logged_at < _SECONDS_BETWEEN_LINES:
            return
        seconds_left = (now - self._started_at) * (self._total_steps - step) / steps_taken
        time_left = tqdm.format_interval(seconds_left)
        log.info("step %d of at most %d, with up to %s left", step, self._total_steps, time_left)
        self._logged_at = now
