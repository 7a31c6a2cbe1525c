"""What every strategy shares: the speaker, the optimiser, validation and tracked values."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from refgen.decoding import Greedy
from refgen.models import Batch, Speaker
from refgen.models.reinforcer import Reinforcer
from refgen.rewards import Context
from refgen.strategies.optimizer import OptimizerConfig


class Strategy(LightningModule, ABC):
    """A way to train the speaker. A subclass takes its settings and parts in `__init__` and writes `loss`."""

    speaker: Speaker
    needs_seed_model = False
    """Whether it is meant to start from a trained model."""
    speaks, listens = True, False
    """Whether it trains the speaker, and the listener."""
    reinforcer: Reinforcer | None

    def __init__(self) -> None:
        super().__init__()
        self.reinforcer = None
        self.logging_step = False
        """True during a step whose values will be logged. Compute costly diagnostics only then."""
        self._tracked: dict[str, tuple[Tensor, int]] = {}

    def bind(self, speaker: Speaker, context: Context, optimizer: OptimizerConfig | None = None) -> None:
        self.speaker, self._optimizer = speaker, optimizer or OptimizerConfig()
        speaker.train_only(self.speaks, self.listens)
        self.prepare(context)

    def prepare(self, context: Context) -> None:
        """Called once, when `speaker` is set and before the first batch."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """The scalar to minimise."""

    def track(self, name: str, value: Tensor) -> None:
        """Log the mean of `value` as `train/<name>`, averaged over the steps since the last logging step."""
        mean = value.detach().float().mean()
        total, count = self._tracked.get(name, (0, 0))
        self._tracked[name] = mean + total, count + 1

    def take_tracked(self) -> dict[str, float]:
        """The tracked means, which start afresh. Only this waits for the device."""
        tracked, self._tracked = self._tracked, {}
        return {name: float(total) / count for name, (total, count) in tracked.items()}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.track("loss", loss)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        return {"rows": batch.rows, "tokens": Greedy().decode(self.speaker.unroll(batch.features), batch)}

    def configure_optimizers(self) -> Any:
        # Fused Adam undoes float16's loss scale itself, too late for the logged norm, and in mixed precision
        # Lightning refuses to clip its gradients.
        precision, clipped = self.trainer.precision, self.trainer.gradient_clip_val
        fused = precision == "32-true" or (precision == "bf16-mixed" and not clipped)
        optimizer = self._optimizer.adam(self.parameters(), fused, self.speaker.projection.parameters())
        schedule = {"scheduler": self._optimizer.schedule(optimizer), "interval": self._optimizer.interval}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.logging_step:
            gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
            self.track("gradient_norm", torch.nn.utils.get_total_norm(gradients))
