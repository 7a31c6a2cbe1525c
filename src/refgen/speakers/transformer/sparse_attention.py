"""Attention over a list of pairs of a query and a key, so that no padding is computed. The `tree` engine uses it."""

import warnings
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from refgen.speakers.precision import full_precision, no_autocast


def by_head(values: Tensor, heads: int) -> Tensor:
    """Turn `[rows, width]` values into `[rows * heads, head_size]`, in float32 or better."""
    return full_precision(values).reshape(len(values) * heads, -1)


class Pairs:
    """Says which keys each query sees, as a sparse matrix with a row for each query and head.

    Args:
        key_index: `[queries, slots]`: the rows of the keys, rising along the visible slots.
        visible: `[queries, slots]`: false for a slot that holds no key. A query that sees none gets zeros.
        key_count: The number of rows that the keys have.
        heads: The number of heads.
    """

    def __init__(self, key_index: Tensor, visible: Tensor, key_count: int, heads: int) -> None:
        self.heads = heads
        self.rows, slots = visible.repeat_interleave(heads, dim=0).nonzero().T.contiguous()
        columns = key_index[:, None] * heads + torch.arange(heads, device=visible.device)[:, None]
        self.columns = columns.take(self.rows * visible.shape[1] + slots)
        self._row_offsets = _offsets(visible.sum(1).repeat_interleave(heads))
        self._shape = (len(visible) * heads, key_count * heads)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Compute scaled dot-product attention, as `[queries, width]`.

        Args:
            queries: `[queries, width]`.
            keys: `[keys * heads, head_size]`, from `by_head`.
            values: Of the same shape as `keys`.
        """
        with no_autocast(queries.device):
            attended = _Attention.apply(self, by_head(queries, self.heads), keys, values)
        return attended.view(queries.shape).to(queries.dtype)

    def dots(self, of_rows: Tensor, of_columns: Tensor) -> Tensor:
        """Compute each pair's dot product of its row's vector and its column's."""
        zeros = of_rows.new_zeros(len(self.columns))
        with warnings.catch_warnings(), torch.sparse.check_sparse_tensor_invariants(False):
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            pattern = torch.sparse_csr_tensor(self._row_offsets, self.columns, zeros, self._shape)
        return torch.sparse.sampled_addmm(pattern, of_rows, of_columns.T).values()

    def reduce_rows(self, values: Tensor, reduction: str) -> Tensor:
        """Give each pair the sum or the max of the `[pairs]` values in its row."""
        by_row = torch.segment_reduce(values, reduction, offsets=self._row_offsets, unsafe=True)
        return by_row.index_select(0, self.rows)

    def sum_by_row(self, weights: Tensor, of_columns: Tensor) -> Tensor:
        """Sum the columns' vectors for each row, with a weight for each pair."""
        return embedding_bag(self.columns, of_columns, self._row_offsets[:-1], mode="sum", per_sample_weights=weights)

    def sum_by_column(self, weights: Tensor, of_rows: Tensor) -> Tensor:
        """Sum the rows' vectors for each column, with a weight for each pair."""
        order, rows, offsets = self._by_column
        return embedding_bag(rows, of_rows, offsets[:-1], mode="sum", per_sample_weights=weights.index_select(0, order))

    @cached_property
    def _by_column(self) -> tuple[Tensor, Tensor, Tensor]:
        """The order that sorts the pairs by column, their rows in that order, and where each column starts."""
        order = self.columns.argsort(stable=True)
        return order, self.rows.index_select(0, order), _offsets(self.columns.bincount(minlength=self._shape[1]))


def _offsets(counts: Tensor) -> Tensor:
    return pad(counts.cumsum(0), (1, 0))


class _Attention(torch.autograd.Function):
    """Attention of `[rows, head_size]` queries to `[columns, head_size]` keys and values."""

    @staticmethod
    def forward(ctx: Any, pairs: Pairs, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        ctx.pairs = pairs
        ctx.scale = queries.shape[1] ** -0.5
        logits = pairs.dots(queries, keys) * ctx.scale
        exponentials = (logits - pairs.reduce_rows(logits, "max")).exp()
        weights = exponentials / pairs.reduce_rows(exponentials, "sum")
        ctx.save_for_backward(queries, keys, values, weights)
        return pairs.sum_by_row(weights, values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_attended: Tensor) -> tuple[Tensor | None, ...]:
        pairs: Pairs = ctx.pairs
        queries, keys, values, weights = (saved.detach() for saved in ctx.saved_tensors)
        d_attended = d_attended.contiguous()
        with no_autocast(queries.device):
            weighted = weights * pairs.dots(d_attended, values)
            d_dots = (weighted - weights * pairs.reduce_rows(weighted, "sum")) * ctx.scale
            d_queries = pairs.sum_by_row(d_dots, keys)
            d_keys = pairs.sum_by_column(d_dots, queries)
            d_values = pairs.sum_by_column(weights, d_attended)
        return None, d_queries, d_keys, d_values
