"""The `tree` engine, for CPUs. It computes each distinct prefix of a referent once, and no padding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from refgen.batches.tokens import continues
from refgen.speakers.precision import full_precision
from refgen.speakers.transformer.decoder import Decoder, Memory
from refgen.speakers.transformer.layout import Layout, packed_rows
from refgen.speakers.transformer.merged_prefixes import merge_prefixes
from refgen.speakers.transformer.sparse_attention import Pairs, by_head
from refgen.speakers.unrolling import Scored, Step, Unrolling, split_scored
from refgen.text import START

_ROWS_PER_BLOCK = 128
"""So many rows of the vocabulary's width stay in a CPU's cache between operations."""

_KeysAndValues = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, `[rows * heads, head_size]`."""


class _Search(NamedTuple):
    """What a search has computed so far."""

    cache: _KeysAndValues
    paths: Tensor
    """`[nodes, position + 1]`: the rows of the cache that hold the prefix of each of the last step's nodes."""
    alive: Tensor
    """`[referents, n]`: the sequences that have not finished."""


class PrefixTree(Unrolling):
    """An unrolling that searches with a key-value cache, and scores the tree of distinct prefixes in one pass.

    Args:
        decoder: The weights.
        memory: What the decoder's `prefill` gave for the batch, from scenes that were encoded without their padding.
        max_length: The most tokens in a sequence.
    """

    def __init__(self, decoder: Decoder, memory: Memory, max_length: int) -> None:
        super().__init__(len(memory.target), max_length, memory.target.device)
        self._decoder = decoder
        self._memory = memory
        self._heads = heads = decoder.config.heads
        self._scene = [(by_head(keys, heads), by_head(values, heads)) for keys, values in memory.scene]
        self._scene_rows = packed_rows(memory.mask)

    def start(self, n: int) -> Step:
        """Return the first step of `n` sequences for each referent, which share their root's row."""
        roots = torch.arange(self.referents, device=self.device)
        layout = Layout(self.referents, 1, roots)
        index = roots[:, None].expand(-1, n)
        no_paths = roots.new_empty(self.referents, 0)
        rows, cache, paths = self._extend(torch.full_like(roots, START), layout, no_paths, [])
        return Step(rows, index, 0, _Search(cache, paths, torch.ones_like(index, dtype=torch.bool)))

    def advance(self, step: Step, tokens: Tensor, parents: Tensor | None = None) -> Step | None:
        """Extend the prefixes as `Unrolling.advance` describes, computing each new one once."""
        cache, paths, alive = step.state
        nodes = step.index
        if parents is not None:
            nodes = nodes.gather(1, parents)
            alive = alive.gather(1, parents)
        alive = alive & continues(tokens)
        places = alive.flatten().nonzero()[:, 0]
        if not len(places):
            return None

        vocabulary_size = step.rows.shape[1]
        keys, children = (nodes * vocabulary_size + tokens).flatten()[places].unique(return_inverse=True)
        first_places = torch.empty_like(keys).scatter_reduce_(0, children, places, "amin", include_self=False)
        layout = Layout(self.referents, tokens.shape[1], first_places)
        rows, cache, paths = self._extend(keys % vocabulary_size, layout, paths[keys // vocabulary_size], cache)
        index = tokens.new_zeros(tokens.shape).masked_scatter_(alive, children)
        return Step(rows, index, step.position + 1, _Search(cache, paths, alive))

    def score(self, *sequences: Tensor) -> list[Scored]:
        """Score each `[referents, n, max_length]` tensor, with gradients, in one pass of the decoder."""
        tree = merge_prefixes(torch.cat(sequences, dim=1))
        logits, _ = self._run(tree.tokens, tree.positions, tree.layout, tree.paths, [])
        return split_scored(_LogSoftmax.apply(logits), tree.node_index, sequences, sparse=True)

    @torch.no_grad()
    def _extend(
        self, tokens: Tensor, layout: Layout, parent_paths: Tensor, cache: _KeysAndValues
    ) -> tuple[Tensor, _KeysAndValues, Tensor]:
        """Compute the nodes of one step of a search. Return their log-probabilities, the new cache and their paths."""
        own_rows = torch.arange(len(tokens), device=self.device) + self._row_count(cache)
        paths = torch.cat([parent_paths, own_rows[:, None]], dim=1)
        positions = torch.full_like(tokens, parent_paths.shape[1])
        logits, cache = self._run(tokens, positions, layout, paths, cache)
        return full_precision(logits[: len(tokens)]).log_softmax(-1), cache, paths

    def _run(
        self, tokens: Tensor, positions: Tensor, layout: Layout, paths: Tensor, cache: _KeysAndValues
    ) -> tuple[Tensor, _KeysAndValues]:
        """Run the decoder on some nodes. Return their logits, followed by any spare rows, and the enlarged cache.

        Args:
            tokens: `[nodes]`: each node's last token.
            positions: `[nodes]`: the position of that token.
            layout: Which referent each node belongs to.
            paths: `[nodes, length]`: the rows of each node's prefix up to its position, where the nodes' own rows
                follow those of the cache.
            cache: The keys and values of earlier nodes.
        """
        layout = layout.with_spare_rows()
        tokens, positions, paths = map(layout.pad, (tokens, positions, paths))
        on_path = torch.arange(paths.shape[1], device=self.device) <= positions[:, None]
        prefix_pairs = Pairs(paths, on_path, self._row_count(cache) + len(tokens), self._heads)
        scene_rows, in_scene = map(layout.spread, (self._scene_rows, self._memory.mask))
        scene_pairs = Pairs(scene_rows, in_scene, self._row_count(self._scene), self._heads)
        enlarged = []

        def attend_to_prefix(layer: int, projected: Tensor) -> Tensor:
            queries, keys, values = projected.chunk(3, -1)
            keys = by_head(keys, self._heads)
            values = by_head(values, self._heads)
            if cache:
                earlier_keys, earlier_values = cache[layer]
                keys = torch.cat([earlier_keys, keys])
                values = torch.cat([earlier_values, values])
            enlarged.append((keys, values))
            return prefix_pairs.attend(queries, keys, values)

        def attend_to_scene(layer: int, queries: Tensor) -> Tensor:
            return scene_pairs.attend(queries, *self._scene[layer])

        logits = self._decoder.logits(tokens, positions, layout, self._memory, attend_to_prefix, attend_to_scene)
        return logits, enlarged

    def _row_count(self, layers: _KeysAndValues) -> int:
        return len(layers[0][0]) // self._heads if layers else 0


class _LogSoftmax(torch.autograd.Function):
    """The log-softmax of `[nodes, vocabulary]` logits in full precision. It takes the sparse gradient of a `Scored`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.dtype = logits.dtype
        rows = torch.empty_like(logits, dtype=torch.promote_types(logits.dtype, torch.float32))
        for block in _blocks(len(rows)):
            torch.log_softmax(full_precision(logits[block]), -1, out=rows[block])
        ctx.save_for_backward(rows)
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_rows: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        if not d_rows.is_sparse:
            return d_rows.addcmul(rows.exp(), -d_rows.sum(1, keepdim=True))
        nodes, columns = d_rows._indices()
        values = d_rows._values()
        totals = values.new_zeros(len(rows)).index_add_(0, nodes, values)
        d_logits = torch.empty_like(rows, dtype=ctx.dtype)
        for block in _blocks(len(rows)):
            d_logits[block] = rows[block].exp().mul_(-totals[block, None])

        # Where a token was read, the two terms nearly cancel, so they are added in full precision.
        places, place_index = (nodes * rows.shape[1] + columns).unique(return_inverse=True)
        d_read = -rows.take(places).exp() * totals[places // rows.shape[1]]
        return d_logits.put_(places, d_read.index_add_(0, place_index, values).to(ctx.dtype))


def _blocks(rows: int) -> list[slice]:
    return [slice(start, start + _ROWS_PER_BLOCK) for start in range(0, rows, _ROWS_PER_BLOCK)]
