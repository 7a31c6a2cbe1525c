"""Losses on references, token by token."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from refgen.models import Scored
from refgen.rewards import Context


def cross_entropy(references: Scored) -> Tensor:
    return -references.chosen().sum() / references.mask.sum()


def _untracked(name: str, value: Tensor) -> None:
    """What `track` does outside a strategy."""


class TokenLoss(nn.Module, ABC):
    needs_seed_model = False
    """Whether it is meant to refine a trained model."""

    def __init__(self) -> None:
        super().__init__()
        self.track: Callable[[str, Tensor], None] = _untracked
        """Logs a value as `train/<name>`. It is the strategy's `track`, once that is bound."""

    def prepare(self, context: Context) -> None:
        """Called once, before the first batch. Keep tensors as buffers, so that they follow the device."""

    @abstractmethod
    def forward(self, references: Scored) -> Tensor:
        """A mean per reference token, the scale on which α mixes it with a sequence loss."""

    def track_cross_entropy(self, references: Scored) -> None:
        """Log plain cross entropy, which lets runs with different losses be compared."""
        with torch.no_grad():
            self.track("cross_entropy", cross_entropy(references))


class CrossEntropy(TokenLoss):
    """Maximum likelihood (Eq. 1), under the full softmax, since targets may hold the unknown token."""

    def forward(self, references: Scored) -> Tensor:
        return cross_entropy(references)
