"""`trainer.max_steps` and `trainer.max_time`, in forms that survive resuming."""

from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Timer


class StepLimit(Callback):
    """Given `max_steps` itself, Lightning resumes with an empty epoch, and counts it as trained."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if 0 <= self._max_steps <= trainer.global_step:
            trainer.should_stop = True


class TimeLimit(Timer):
    """Counts from each start, as a cluster's limit does. Lightning's would leave a resumed run no time."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        """At least one step is taken, so that there is a model."""
