"""The frozen output layer, and scores that never hold a row over the whole vocabulary for every position."""

from collections.abc import Callable
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from refgen.features.products import linear
from refgen.speakers.precision import full_precision, no_autocast
from refgen.speakers.pretrained.subwords import Subwords
from refgen.speakers.unrolling import RowFunction, Scored
from refgen.text import FIRST_WORD, UNKNOWN

_LOGITS_PER_SLICE = 2**22
_FEWEST_NODES_PER_SLICE = 64
_IMPOSSIBLE_LOGIT = -1e4


class Head(nn.Module):
    """Turns hidden states into log-probabilities of refgen's ids, in full precision whatever autocast says.

    UNKNOWN gets the summed probability of the model's banned tokens, and END that of the tokens that end its turn.

    Args:
        weight: The `[the model's ids, width]` weight of the model's output layer.
        tokenizer: Says which of those ids are banned, which end a turn and which are ordinary.
    """

    banned: Tensor
    ends: Tensor
    ordinary: Tensor

    def __init__(self, weight: Tensor, tokenizer: Subwords) -> None:
        super().__init__()
        weight = weight.detach()
        self.register_buffer("banned", weight[tokenizer.banned].float(), persistent=False)
        self.register_buffer("ends", weight[tokenizer.ends].float(), persistent=False)
        self.register_buffer("ordinary", weight[tokenizer.ordinary].float(), persistent=False)

    def _logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the four special ids, and those of the ordinary tokens."""
        with no_autocast(hidden.device):
            unknown = linear(hidden, self.banned).logsumexp(1)
            end = linear(hidden, self.ends).logsumexp(1)
            special = pad(torch.stack([unknown, end], dim=1), (UNKNOWN, 0), value=_IMPOSSIBLE_LOGIT)  # PAD and START
            return special, linear(hidden, self.ordinary)

    def forward(self, hidden: Tensor) -> Tensor:
        """Turn `[nodes, width]` hidden states into `[nodes, vocabulary]` log-probabilities."""
        return torch.cat(self._logits(full_precision(hidden)), dim=1).log_softmax(1)

    def summary(self, hidden: Tensor) -> Tensor:
        """Turn `[nodes, width]` into `[nodes, 5]`: the four special ids' logits, and the log of the normaliser."""
        special, ordinary = self._logits(hidden)
        log_normaliser = torch.logaddexp(special.logsumexp(1), ordinary.logsumexp(1))
        return torch.cat([special, log_normaliser[:, None]], dim=1)

    def apply_in_slices(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Apply `function` to a few rows of the `[nodes, ...]` inputs at a time, and join the results.

        The backward pass computes each slice's logits again, so that those of all nodes are never held at once.
        """
        nodes_per_slice = max(_FEWEST_NODES_PER_SLICE, _LOGITS_PER_SLICE // len(self.ordinary))
        slices = zip(*(tensor.split(nodes_per_slice) for tensor in inputs), strict=True)
        return torch.cat([checkpoint(function, *arguments, use_reentrant=False) for arguments in slices])


OutputLayer = TypeVar("OutputLayer", bound=Callable[[Tensor], Tensor])


class LazyScored(Scored, Generic[OutputLayer]):
    """Scores that are kept as hidden states, and turned into log-probabilities only where they are read.

    Args:
        head: The output layer.
        hidden: `[nodes, width]`.
        summary: `[nodes, 5]`: the head's `summary` of `hidden`.
        index: `[referents, n, max_length]`: each position's node.
        tokens: `[referents, n, max_length]` token ids.
    """

    def __init__(self, head: OutputLayer, hidden: Tensor, summary: Tensor, index: Tensor, tokens: Tensor) -> None:
        self._head = head
        self._hidden = hidden
        self._summary = summary
        vars(self).update(index=index, tokens=tokens, sparse=True)  # These are fields of a frozen dataclass.

    @cached_property
    def rows(self) -> Tensor:
        """All `[nodes, vocabulary]` rows at once, which can take gigabytes. `read` and `reduce` do without them."""
        return self._head(self._hidden)


class HiddenScored(LazyScored[Head]):
    """The cached engine's scores, whose output layer is a plain matrix."""

    def read(self, columns: Tensor) -> Tensor:
        """Do what `Scored.read` does, with only the output weights of `columns`."""
        summary = self._summary[self.index]
        weights = self._head.ordinary[(columns - FIRST_WORD).clamp(min=0)]
        with no_autocast(columns.device):
            hidden = self._hidden[self.index][..., None, :]
            ordinary_logits = (hidden @ weights.mT)[..., 0, :]
        special_logits = summary.gather(-1, columns.clamp(max=FIRST_WORD).expand_as(ordinary_logits))
        logits = ordinary_logits.where(columns >= FIRST_WORD, special_logits)
        log_normaliser = summary[..., FIRST_WORD:]
        return logits - log_normaliser

    def reduce(self, function: RowFunction) -> Tensor:
        """Do what `Scored.reduce` does, on a few rows at a time."""

        def reduce_slice(hidden: Tensor, is_first: Tensor) -> Tensor:
            return function(self._head(hidden), is_first)

        is_first = self.first_rows(len(self._hidden))
        return self._head.apply_in_slices(reduce_slice, self._hidden, is_first)[self.index]
