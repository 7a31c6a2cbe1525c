"""The visual encoder, which turns feature blocks into one vector."""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize

from refgen.batches.blocks import TOKENS
from refgen.features.products import linear
from refgen.speakers.common_config import CommonConfig


class VisualEncoder(nn.Linear):
    """A linear projection of the vector blocks. Each is scaled first, or 4,096 features would swamp a location.

    Args:
        config: The `speaker` settings.
        widths: The last dimension of each block. Blocks of tokens are ignored.
    """

    def __init__(self, config: CommonConfig, widths: dict[str, int]) -> None:
        vector_widths = {name: width for name, width in widths.items() if name not in TOKENS}
        super().__init__(sum(vector_widths.values()), config.embedding_size)
        self.config = config
        self.blocks = tuple(vector_widths)
        self._widths = list(vector_widths.values())
        if config.learned_scale:
            self.scales = nn.Parameter(torch.full((len(self.blocks),), float(config.learned_scale)))

    def encode(self, features: dict[str, Tensor]) -> Tensor:
        """Project the `[objects, width]` blocks to `[objects, embedding_size]`."""
        scaled = [self._scale(name, features[name].to(self.weight.dtype)) for name in self.blocks]
        projected = linear(torch.cat(scaled, dim=1), self.weight, self.bias)
        return dropout(projected, self.config.visual_dropout_rate, self.training)

    def block_weights(self) -> dict[str, list[Tensor]]:
        """Return each block's columns of the projection, and its learned scale if it has one."""
        columns = self.weight.detach().split(self._widths, dim=1)
        weights = {name: [block_columns] for name, block_columns in zip(self.blocks, columns, strict=True)}
        if self.config.learned_scale:
            for name, scale in zip(self.blocks, self.scales.detach().split(1), strict=True):
                weights[name].append(scale)
        return weights

    def _scale(self, name: str, block: Tensor) -> Tensor:
        config = self.config
        if config.learned_scale:
            return self.scales[self.blocks.index(name)] * normalize(block)
        if name == "location":
            return config.location_scale * (2 * block - 1)
        norm = config.location_scale if name.startswith("location") else config.feature_scale
        return norm * normalize(block)
