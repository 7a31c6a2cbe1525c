"""Losses on references, token by token."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from refgen.models import Scored
from refgen.rewards import Context


class TokenLoss(nn.Module, ABC):
    def prepare(self, context: Context) -> None:
        """Called once, before the first batch. Keep tensors as buffers, so that they follow the device."""

    @abstractmethod
    def forward(self, references: Scored) -> Tensor:
        """A mean per reference token, the scale on which α mixes it with a sequence loss."""


class CrossEntropy(TokenLoss):
    """Maximum likelihood (Eq. 1), under the full softmax, since targets may hold the unknown token."""

    def forward(self, references: Scored) -> Tensor:
        return -references.chosen().sum() / references.mask.sum()
