"""The transformer's decoder. It runs on any set of prefixes, and an engine says which those are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from refgen.features.products import linear
from refgen.speakers.precision import full_precision
from refgen.speakers.transformer.attention import attention, split_heads
from refgen.speakers.transformer.config import TransformerConfig
from refgen.speakers.transformer.layout import Layout, SelfAttention
from refgen.speakers.transformer.scene_encoder import EncodedScene

_SUBLAYERS = 3
"""A layer's self-attention, cross-attention and feed-forward network. Each has a dropout mask."""

NodeAttention = Callable[[int, Tensor], Tensor]
"""Attends within a layer, given its number and the nodes' projections, and returns `[nodes, width]`."""


class Memory(NamedTuple):
    """All that the decoder needs of a batch of referents. It is computed once for all their sequences."""

    target: Tensor
    """`[referents, width]`, which is added to every token's embedding."""
    scene: list[tuple[Tensor, Tensor]]
    """Each layer's keys and values of the scene's tokens, `[nodes, width]` in the scene's layout."""
    mask: Tensor
    """`[referents, tokens]`: true for the scene's tokens that are not padding."""
    patches: list[tuple[Tensor, Tensor]]
    """Each layer's keys and values of the patches, `[referents, patches, width]`. It is empty if there are none."""
    dropout_masks: Tensor | None
    """`[referents, 1 + 3 × layers, width]`. A referent's positions share them, so that sampling and scoring agree."""


class Decoder(nn.Module):
    """Computes what `nn.TransformerDecoder` does with the same weights, which that module holds.

    Args:
        config: The `speaker` settings.
        vocabulary_size: The number of token ids.
        patches: Attend to patches too. They get a softmax of their own and a gate, so that they can be added to a
            trained model without effect.
    """

    def __init__(self, config: TransformerConfig, vocabulary_size: int, patches: bool) -> None:
        super().__init__()
        self.config = config
        width = config.embedding_size
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Embedding(config.max_length, width)
        layers = [
            nn.TransformerDecoderLayer(
                width, config.heads, config.hidden_size, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(config.layers)
        ]
        self.stack: Any = nn.TransformerDecoder(layers[0], 1, nn.LayerNorm(width))
        self.stack.layers = nn.ModuleList(layers)  # Those that it makes are copies, with equal initial weights.
        self.output = nn.Linear(width, vocabulary_size)
        if patches:
            self.patch_gates = nn.Parameter(torch.ones(config.layers, width))

    def prefill(self, scene: EncodedScene) -> Memory:
        """Compute each layer's keys and values of a batch's scenes, and draw the batch's dropout masks."""
        config = self.config
        target = scene.tokens[:, 0]
        dropout_masks = None
        if self.training and config.dropout:
            ones = self.positions.weight.new_ones(len(target), 1 + _SUBLAYERS * config.layers, config.embedding_size)
            dropout_masks = nn.functional.dropout(ones, config.dropout)
        patches = [] if scene.patches is None else self._keys_and_values(scene.patches)
        scene_nodes = scene.layout.to_nodes(scene.tokens)
        return Memory(target, self._keys_and_values(scene_nodes), scene.mask, patches, dropout_masks)

    def _keys_and_values(self, tokens: Tensor) -> list[tuple[Tensor, Tensor]]:
        width = self.config.embedding_size
        pairs = []
        for layer in self.stack.layers:
            weights = layer.multihead_attn  # Its first `width` rows are the queries'.
            keys, values = linear(tokens, weights.in_proj_weight[width:], weights.in_proj_bias[width:]).chunk(2, -1)
            pairs.append((keys, values))
        return pairs

    def forward(
        self, tokens: Tensor, positions: Tensor, layout: Layout, memory: Memory, self_attention: SelfAttention
    ) -> Tensor:
        """Compute the `[nodes, vocabulary]` log-probabilities of the token after each node, with attention on grids.

        Args:
            tokens: `[nodes]`: each node's last token.
            positions: The position of that token, as `[nodes]`, or as `[1]` if all have the same.
            layout: Which referent each node belongs to.
            memory: What `prefill` gave for scenes that have kept their padding.
            self_attention: Lets each node attend to its own prefix, which only the engine knows.
        """

        def attend_to_prefix(number: int, projected: Tensor) -> Tensor:
            queries, keys, values = map(self._split_heads, layout.to_grid(projected).chunk(3, -1))
            return layout.to_nodes(self_attention(number, queries, keys, values).transpose(1, 2))

        def attend_to_scene(number: int, queries: Tensor) -> Tensor:
            keys, values = (nodes.unflatten(0, memory.mask.shape) for nodes in memory.scene[number])
            return self._attend_on_grid(queries, layout, keys, values, memory.mask[:, None, None])

        logits = self.logits(tokens, positions, layout, memory, attend_to_prefix, attend_to_scene)
        return full_precision(logits).log_softmax(-1)

    def logits(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: Layout,
        memory: Memory,
        attend_to_prefix: NodeAttention,
        attend_to_scene: NodeAttention,
    ) -> Tensor:
        """Compute the `[nodes, vocabulary]` logits of the token after each node.

        Args:
            tokens: As for `forward`.
            positions: As for `forward`.
            layout: As for `forward`.
            memory: What `prefill` gave.
            attend_to_prefix: Takes the nodes' queries, keys and values side by side, as `[nodes, 3 * width]`.
            attend_to_scene: Takes the nodes' queries.
        """
        width = self.config.embedding_size
        masks = None if memory.dropout_masks is None else iter(memory.dropout_masks.unbind(1))

        def dropout(values: Tensor) -> Tensor:
            """Apply the next of the masks."""
            return values if masks is None else values * layout.spread(next(masks))

        hidden = dropout(self.embedding(tokens) + self.positions(positions) + layout.spread(memory.target))
        for number, layer in enumerate(self.stack.layers):
            weights = layer.self_attn
            projected = linear(layer.norm1(hidden), weights.in_proj_weight, weights.in_proj_bias)
            hidden = hidden + dropout(weights.out_proj(attend_to_prefix(number, projected)))

            weights = layer.multihead_attn
            queries = linear(layer.norm2(hidden), weights.in_proj_weight[:width], weights.in_proj_bias[:width])
            attended = attend_to_scene(number, queries)
            if memory.patches:
                from_patches = self._attend_on_grid(queries, layout, *memory.patches[number])
                attended = attended + self.patch_gates[number] * from_patches
            hidden = hidden + dropout(weights.out_proj(attended))

            hidden = hidden + dropout(layer.linear2(layer.linear1(layer.norm3(hidden)).relu()))
        return self.output(self.stack.norm(hidden))

    def _attend_on_grid(
        self, queries: Tensor, layout: Layout, keys: Tensor, values: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Let `[nodes, width]` queries attend to their referents' `[referents, keys, width]` keys and values."""
        queries, keys, values = map(self._split_heads, (layout.to_grid(queries), keys, values))
        return layout.to_nodes(attention(queries, keys, values, mask).transpose(1, 2))

    def _split_heads(self, grid: Tensor) -> Tensor:
        return split_heads(grid, self.config.heads)
