"""Step-by-step decoding with a key-value cache, laid out by referent, for the `fixed` engine and pretrained models."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from refgen.batches.tokens import continues
from refgen.speakers.transformer.attention import attention
from refgen.speakers.transformer.decoder import Decoder, Memory
from refgen.speakers.transformer.layout import Layout
from refgen.speakers.unrolling import Step, Unrolling
from refgen.text import START


class _Cache(NamedTuple):
    """A search's keys and values. Each step appends `n` slots, so a beam reorders only `visible` and `alive`."""

    layers: list[tuple[Tensor, Tensor]]
    """Each layer's keys and values, `[referents, heads, slots, head_size]`."""
    visible: Tensor
    """`[referents, n, slots]`: the slots that hold each sequence's prefix."""
    alive: Tensor
    """`[referents, n]`: the sequences that have not finished."""


class CachedUnrolling(Unrolling):
    """An unrolling that searches with a key-value cache. A subclass chooses the nodes to compute, and scores.

    Args:
        decoder: The weights.
        memory: What the decoder's `prefill` gave for the batch.
        max_length: The most tokens in a sequence.
    """

    def __init__(self, decoder: Decoder, memory: Memory, max_length: int) -> None:
        super().__init__(len(memory.target), max_length, memory.target.device)
        self._decoder = decoder
        self._memory = memory

    @abstractmethod
    def _layout(self, alive: Tensor) -> Layout | None:
        """Choose the nodes to compute among `[referents, n]`, or none if all sequences have finished."""

    def _attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Compute a layer's self-attention. `visible` is `[referents, queries, keys]`."""
        return attention(queries, keys, values, visible[:, None])

    def _rows(self, outputs: Tensor) -> Tensor:
        """Turn the decoder's outputs into a step's log-probabilities."""
        return outputs

    def start(self, n: int) -> Step:
        """Return the first step of `n` sequences for each referent. START is computed once for all of them."""
        tokens = torch.full((self.referents, 1), START, device=self.device)
        alive = continues(tokens)
        empty_cache = _Cache(layers=[], visible=alive.new_empty(self.referents, 1, 0), alive=alive)
        step = self._extend(tokens, 0, empty_cache)
        assert step is not None
        cache = _Cache(step.state.layers, step.state.visible.expand(-1, n, -1), alive.expand(-1, n))
        return Step(step.rows, step.index.expand(-1, n), 0, cache)

    def advance(self, step: Step, tokens: Tensor, parents: Tensor | None = None) -> Step | None:
        """Extend the prefixes as `Unrolling.advance` describes, computing only the new tokens."""
        layers, visible, alive = step.state
        if parents is not None:
            visible = visible.take_along_dim(parents[..., None], 1)
            alive = alive.gather(1, parents)
        return self._extend(tokens, step.position + 1, _Cache(layers, visible, alive & continues(tokens)))

    def _extend(self, tokens: Tensor, position: int, cache: _Cache) -> Step | None:
        """Run the decoder on `[referents, n]` tokens, and return their step with the enlarged cache."""
        layout = self._layout(cache.alive)
        if layout is None:
            return None
        itself = torch.eye(layout.slots, dtype=torch.bool, device=self.device).expand(self.referents, -1, -1)
        visible = torch.cat([cache.visible, itself], dim=2)
        layers = []

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            if cache.layers:
                earlier_keys, earlier_values = cache.layers[layer]
                keys = torch.cat([earlier_keys, keys], dim=2)
                values = torch.cat([earlier_values, values], dim=2)
            layers.append((keys, values))
            return self._attend(layer, queries, keys, values, visible)

        node_tokens = layout.to_nodes(tokens)[:, 0]
        positions = node_tokens.new_full((1,), position)
        with torch.no_grad():
            rows = self._rows(self._decoder(node_tokens, positions, layout, self._memory, attend))
        row_numbers = torch.arange(len(node_tokens), device=self.device)
        index = layout.to_grid(row_numbers[:, None])[..., 0]
        return Step(rows, index, position, _Cache(layers, visible, cache.alive))
