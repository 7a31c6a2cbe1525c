"""Adam, and its schedule."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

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
    """

    lr: float = 5e-4
    decay: float = 1.0
    decay_every: int = 3

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, f"optimizer.lr is {self.lr}. It must be above 0.")
        require(0 < self.decay <= 1, f"optimizer.decay is {self.decay}. It must be above 0 and at most 1.")
        require(self.decay_every > 0, f"optimizer.decay_every is {self.decay_every}. It must be at least 1.")

    def adam(self, parameters: Iterable[nn.Parameter], fused: bool = True) -> torch.optim.Adam:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        return torch.optim.Adam(trained, self.lr, fused=fused and trained[0].device.type in ("cpu", "cuda"))

    def schedule(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.StepLR:
        return torch.optim.lr_scheduler.StepLR(optimizer, self.decay_every, self.decay)
