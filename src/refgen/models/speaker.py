"""The one encoder-decoder (Panagiaris et al. 2020, section 3)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from refgen.errors import require
from refgen.models.decoder import Decoder
from refgen.models.fixed_shapes import FixedShapes
from refgen.models.prefix_tree import PrefixTree
from refgen.models.unrolling import Unrolling


@dataclass
class SpeakerConfig:
    """The speaker.

    Args:
        embedding_size: Width of the word embeddings and of the projected visual input.
        hidden_size: Width of the LSTM.
        max_length: Most words in an expression. Longer references are cut for MLE, and for nothing else.
        dropout: Rate on the projected visual input and on the LSTM's output.
        feature_scale: Length to which the region and image blocks are each normalised.
        location_scale: The location's numbers are mapped from 0..1 to plus or minus this.
        engine: How to run: tree (shared prefixes), fixed (fixed shapes), or auto (tree on a CPU, else fixed).
    """

    embedding_size: int = 512
    hidden_size: int = 512
    max_length: int = 10
    dropout: float = 0.0
    feature_scale: float = 5.0
    location_scale: float = 10.0
    engine: Literal["auto", "tree", "fixed"] = "auto"

    def __post_init__(self) -> None:
        for name in ("embedding_size", "hidden_size", "max_length", "feature_scale", "location_scale"):
            require(getattr(self, name) > 0, f"speaker.{name} is {getattr(self, name)}. It must be above 0.")
        require(0 <= self.dropout < 1, f"speaker.dropout is {self.dropout}. It must be at least 0 and below 1.")


class Speaker(nn.Module):
    """Projects the feature blocks, shows them to an LSTM at t = 0, and predicts words."""

    def __init__(self, config: SpeakerConfig, vocabulary_size: int, widths: dict[str, int]) -> None:
        super().__init__()
        self.config, self.widths = config, dict(widths)
        self.projection = nn.Linear(sum(widths.values()), config.embedding_size)
        self.decoder = Decoder(vocabulary_size, config.embedding_size, config.hidden_size)

    def encode(self, features: dict[str, Tensor]) -> Tensor:
        """The visual input. Each block is scaled on its own, or 4,096 numbers would drown the location's five."""
        config, dtype = self.config, self.projection.weight.dtype
        blocks = [
            *(config.feature_scale * nn.functional.normalize(features[key].to(dtype)) for key in ("region", "image")),
            config.location_scale * (2 * features["location"].to(dtype) - 1),
        ]
        return nn.functional.dropout(self.projection(torch.cat(blocks, dim=1)), config.dropout, self.training)

    def unroll(self, features: dict[str, Tensor], expected: Tensor | None = None) -> Unrolling:
        """Set the speaker to a batch. `expected` may name sequences that will be scored; it changes no result."""
        config = self.config
        state = self.decoder.see(self.encode(features))
        keep = None
        if self.training and config.dropout:
            # One mask per referent and position, so that drawing and scoring agree and prefixes stay shared.
            ones = state[0].new_ones(len(state[0]), config.max_length, config.hidden_size)
            keep = nn.functional.dropout(ones, config.dropout)
        if config.engine == "tree" or (config.engine == "auto" and state[0].device.type == "cpu"):
            return PrefixTree(self.decoder, state, config.max_length, keep, expected)
        return FixedShapes(self.decoder, state, config.max_length, keep)
