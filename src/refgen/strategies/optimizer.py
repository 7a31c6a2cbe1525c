"""Adam, and its schedule."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from refgen.errors import require


@dataclass
class OptimizerConfig:
    """Adam.

    Args:
        lr: The learning rate at the start.
        decay: What the rate is multiplied by, every `decay_every` epochs. 1 keeps it fixed.
        decay_every: Epochs between decays.
        beta1: Adam's momentum.
        visual_lr: The visual encoder's rate at the start, if it differs.
        tenfold_steps: In place of decay: hold the rates for this many steps, then let them fall tenfold in as many.
    """

    lr: float = 5e-4
    decay: float = 1.0
    decay_every: int = 3
    beta1: float = 0.9
    visual_lr: float | None = None
    tenfold_steps: int | None = None

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, f"optimizer.lr is {self.lr}. It must be above 0.")
        require(0 < self.decay <= 1, f"optimizer.decay is {self.decay}. It must be above 0 and at most 1.")
        require(self.decay_every > 0, f"optimizer.decay_every is {self.decay_every}. It must be at least 1.")
        require(0 <= self.beta1 < 1, f"optimizer.beta1 is {self.beta1}. It must be at least 0 and below 1.")
        for name in ("visual_lr", "tenfold_steps"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"optimizer.{name} is {value}. It must be above 0, or null.")
        require(
            self.tenfold_steps is None or self.decay == 1,
            "optimizer.decay and optimizer.tenfold_steps are two schedules. Set the first to 1 or the second to null.",
        )

    def adam(
        self, parameters: Iterable[nn.Parameter], fused: bool = True, visual: Iterable[nn.Parameter] = ()
    ) -> torch.optim.Adam:
        """`visual` are those of `parameters` that `visual_lr` is for."""
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        apart = set(visual) if self.visual_lr else set()
        groups: list[dict[str, Any]] = [{"params": [parameter for parameter in trained if parameter not in apart]}]
        if apart:
            groups.append({"params": [parameter for parameter in trained if parameter in apart], "lr": self.visual_lr})
        fused = fused and trained[0].device.type in ("cpu", "cuda")
        return torch.optim.Adam(groups, self.lr, betas=(self.beta1, 0.999), fused=fused)

    @property
    def interval(self) -> str:
        """What `schedule` counts."""
        return "step" if self.tenfold_steps else "epoch"

    def schedule(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        if steps := self.tenfold_steps:
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.1 ** max(0, step / steps - 1))
        return torch.optim.lr_scheduler.StepLR(optimizer, self.decay_every, self.decay)
