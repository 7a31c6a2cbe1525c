"""The decoder's interface: step-by-step decoding for searches, and teacher-forced scoring for losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from refgen.speakers.precision import full_precision
from refgen.text import PAD, START

RowFunction = Callable[[Tensor, Tensor], Tensor]
"""Gives `[rows]` values from `[rows, vocabulary]` log-probabilities and the `[rows]` marks of those at position 0."""


class _SparseRead(torch.autograd.Function):
    """The lookup `rows[index, columns]` with a sparse gradient, which saves several passes over all rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, columns: Tensor) -> Tensor:
        ctx.shape = rows.shape
        ctx.save_for_backward(index, columns)
        return rows[index, columns]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        index, columns = ctx.saved_tensors
        indices = torch.stack([index.flatten(), columns.flatten()])
        with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns despite the keyword for this.
            d_rows = torch.sparse_coo_tensor(indices, gradient.flatten(), ctx.shape)
        return d_rows, None, None


@dataclass(frozen=True)
class Scored:
    """Token sequences with the speaker's distribution over the whole vocabulary at each position."""

    rows: Tensor
    """`[nodes, vocabulary]` log-probabilities, never in half precision. Some rows may be unused."""
    index: Tensor
    """`[referents, n, max_length]`: each position's row. Outside the mask it is arbitrary but valid."""
    tokens: Tensor
    """`[referents, n, max_length]` token ids."""
    sparse: bool = False
    """True if `rows` accepts a sparse gradient and a loss may read values back to the host, as on the tree engine."""

    @property
    def mask(self) -> Tensor:
        """`[referents, n, max_length]`: true at the positions that hold a token."""
        return self.tokens != PAD

    def read(self, columns: Tensor) -> Tensor:
        """Gather the log-probabilities of some tokens at each position, faster than by indexing `rows`.

        Args:
            columns: Token ids that broadcast to `[referents, n, max_length, k]`, which is the result's shape.
        """
        index, columns = torch.broadcast_tensors(self.index[..., None], columns)
        if self.sparse:
            return _SparseRead.apply(self.rows, index, columns)
        flat_index = (index * self.rows.shape[1] + columns).flatten()
        return self.rows.flatten().gather(0, flat_index).view(index.shape)

    def reduce(self, function: RowFunction) -> Tensor:
        """Compute a value from each position's whole row, as `[referents, n, max_length]`.

        Args:
            function: Gives `[rows]` values from `[rows, vocabulary]` log-probabilities and the `[rows]` marks of those
                at position 0.
        """
        row_values = function(self.rows, self.first_rows(len(self.rows)))
        return row_values[self.index]

    def first_rows(self, count: int) -> Tensor:
        """Mark, as `[count]`, the rows at position 0. `count` is the number of rows."""
        marks = torch.zeros(count, dtype=torch.bool, device=self.index.device)
        return marks.index_fill_(0, self.index[..., 0].flatten(), True)

    def chosen(self) -> Tensor:
        """Return each token's log-probability as `[referents, n, max_length]`, with 0 outside the mask."""
        return self.read(self.tokens[..., None])[..., 0].where(self.mask, 0)


@dataclass(frozen=True)
class Step:
    """Next-token log-probabilities, without gradient. `rows[index]` is `[referents, n, vocabulary]`."""

    rows: Tensor
    """`[nodes, vocabulary]`, never in half precision. Sequences with the same prefix may share a row."""
    index: Tensor
    """`[referents, n]`: each sequence's row. For a finished sequence it is arbitrary but valid."""
    position: int
    """The position of the token that is predicted, from 0."""
    state: Any
    """Whatever `advance` needs to go on, such as a key-value cache. Searches do not read it."""


class Unrolling(ABC):
    """The decoder conditioned on one batch of referents. All calls on it share the same dropout masks.

    Args:
        referents: The number of referents in the batch.
        max_length: The speaker's `config.max_length`.
        device: The device of the speaker's weights.
    """

    def __init__(self, referents: int, max_length: int, device: torch.device) -> None:
        self.referents = referents
        self.max_length = max_length
        self.device = device

    @abstractmethod
    def start(self, n: int) -> Step:
        """Return the first step of `n` sequences for each referent."""

    @abstractmethod
    def advance(self, step: Step, tokens: Tensor, parents: Tensor | None = None) -> Step | None:
        """Extend each prefix by a token, and return the next step. It may return None once all have finished.

        Args:
            step: The step that the tokens were chosen from.
            tokens: `[referents, n]`. END and PAD finish a prefix, and its later rows are meaningless.
            parents: `[referents, n]`: which of its referent's prefixes each token extends. By default, the i-th token
                extends the i-th prefix.
        """

    @abstractmethod
    def score(self, *sequences: Tensor) -> list[Scored]:
        """Score each `[referents, n, max_length]` tensor, with gradients. Passing all in one call is fastest."""


def teacher_forcing_inputs(sequences: Tensor) -> Tensor:
    """Shift `[..., max_length]` sequences right behind START, so that each position holds the token before it."""
    return torch.nn.functional.pad(sequences[..., :-1], (1, 0), value=START)


class CausalUnrolling(Unrolling):
    """An unrolling of any causal model, given only its teacher-forced pass. Each step runs the whole prefix again.

    Args:
        logits: Maps `[referents, n, length]` input ids, which begin with START, to the `[referents, n, length,
            vocabulary]` logits of each next token. It must draw no random numbers, or sampling and scoring disagree.
        referents: The number of referents in the batch.
        max_length: The speaker's `config.max_length`.
        device: The device of the speaker's weights.
    """

    def __init__(
        self, logits: Callable[[Tensor], Tensor], referents: int, max_length: int, device: torch.device
    ) -> None:
        super().__init__(referents, max_length, device)
        self._logits = logits

    def _rows_and_index(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Turn `[..., vocabulary]` logits into `[nodes, vocabulary]` log-probabilities, and their `[...]` index."""
        rows = full_precision(logits.flatten(0, -2)).log_softmax(-1)
        index = torch.arange(len(rows), device=self.device).view(logits.shape[:-1])
        return rows, index

    def _step(self, prefixes: Tensor) -> Step:
        with torch.no_grad():
            rows, index = self._rows_and_index(self._logits(prefixes)[:, :, -1])
        return Step(rows, index, position=prefixes.shape[2] - 1, state=prefixes)

    def start(self, n: int) -> Step:
        """Return the first step of `n` sequences for each referent."""
        return self._step(torch.full((self.referents, n, 1), START, device=self.device))

    def advance(self, step: Step, tokens: Tensor, parents: Tensor | None = None) -> Step:
        """Extend the prefixes as `Unrolling.advance` describes, and run the model on the whole of each."""
        prefixes = step.state
        if parents is not None:
            prefixes = prefixes.take_along_dim(parents[..., None], 1)
        return self._step(torch.cat([prefixes, tokens[..., None]], dim=2))

    def score(self, *sequences: Tensor) -> list[Scored]:
        """Score each `[referents, n, max_length]` tensor with one pass of the model."""
        results = []
        for tokens in sequences:
            rows, index = self._rows_and_index(self._logits(teacher_forcing_inputs(tokens)))
            results.append(Scored(rows, index, tokens))
        return results


def split_scored(rows: Tensor, index: Tensor, sequences: Sequence[Tensor], sparse: bool = False) -> list[Scored]:
    """Give each of several tensors that were scored together its `Scored`.

    Args:
        rows: The `[nodes, vocabulary]` log-probabilities, which they share.
        index: Each position's row, for `torch.cat(sequences, dim=1)`.
        sequences: The `[referents, n, max_length]` tensors.
        sparse: As in `Scored`.
    """
    indexes = index.split([tokens.shape[1] for tokens in sequences], dim=1)
    return [Scored(rows, indexes[number], tokens, sparse) for number, tokens in enumerate(sequences)]
