"""The layers that Yu et al. (2017) train beside a speaker, to embed objects and expressions as unit vectors.

`listeners/embedding.py` makes a listener of them.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from refgen.batches.tokens import continues
from refgen.speakers.common_config import CommonConfig
from refgen.speakers.lstm.decoder import apply_gates
from refgen.speakers.precision import full_precision, keep_out_of_float16, no_autocast
from refgen.speakers.visual_encoder import VisualEncoder


class TextEncoder(nn.LSTM):
    """An LSTM that encodes an expression as the hidden state after its last word."""

    weight_ih_l0: Tensor
    weight_hh_l0: Tensor
    bias_ih_l0: Tensor
    bias_hh_l0: Tensor

    def __init__(self, config: CommonConfig) -> None:
        super().__init__(config.embedding_size, config.hidden_size, batch_first=True)
        keep_out_of_float16(self)

    def encode(self, embedding: nn.Embedding, sequences: Tensor) -> Tensor:
        """Encode `[..., max_length]` ids as `[..., hidden_size]`. An absent sequence gives zeros."""
        tokens = sequences.flatten(0, -2)
        lengths = continues(tokens).sum(-1)
        if tokens.device.type == "cpu":
            states = self.shared_prefixes(embedding, tokens, lengths)
        else:
            states = self.fixed_shapes(embedding, tokens, lengths)
        return states.view(*sequences.shape[:-1], -1)

    def fixed_shapes(self, embedding: nn.Embedding, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Encode as `[sequences, hidden_size]` for a GPU, with no shape that depends on a value.

        Args:
            embedding: The word embeddings.
            tokens: `[sequences, max_length]` ids.
            lengths: `[sequences]`: the number of words in each.
        """
        is_last_word = torch.arange(1, tokens.shape[1] + 1, device=tokens.device) == lengths[:, None]
        states, _ = self(embedding(tokens))
        return (states * is_last_word[..., None]).sum(1)

    def shared_prefixes(self, embedding: nn.Embedding, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Compute what `fixed_shapes` does, from the same arguments, for a CPU.

        It needs one input product for each distinct word, and one recurrent product for each distinct prefix.
        """
        words, word_numbers = tokens.unique(return_inverse=True)
        word_gates = linear(embedding(words), self.weight_ih_l0, self.bias_ih_l0 + self.bias_hh_l0)
        # Lightning turns autocast's cache off, so each position would cast this weight and its gradient again.
        recurrent_weight = self.weight_hh_l0.to(word_gates.dtype)
        hidden = cell = self.weight_hh_l0.new_zeros(1, self.hidden_size)
        states = [hidden]  # the empty prefix's, and then those of the distinct prefixes of each length
        prefix_rows = torch.zeros_like(lengths)  # each sequence's row in `hidden` and `cell`
        last_rows = torch.zeros_like(lengths)  # each sequence's latest row among all `states`
        for position in range(int(lengths.max())):
            alive = lengths > position
            keys = prefix_rows * len(words) + word_numbers[:, position]
            distinct_keys, new_rows = keys[alive].unique(return_inverse=True)
            prefix_rows[alive] = new_rows
            parents = distinct_keys // len(words)
            gates = word_gates.index_select(0, distinct_keys % len(words))
            if position > 0:
                distinct_parents, parent_index = parents.unique_consecutive(return_inverse=True)
                recurrent = linear(hidden.index_select(0, distinct_parents), recurrent_weight)
                gates = gates + recurrent.index_select(0, parent_index)
            hidden, cell = apply_gates(gates, cell.index_select(0, parents))
            last_rows = last_rows.where(~alive, prefix_rows + sum(map(len, states)))
            states.append(hidden)
        return torch.cat(states).index_select(0, last_rows)


class Tower(nn.Sequential):
    """Two layers that map vectors of size `width` into the space where objects and expressions are compared."""

    def __init__(self, width: int, config: CommonConfig) -> None:
        super().__init__(
            nn.Linear(width, config.embedding_size),
            nn.ReLU(),
            nn.Dropout(config.visual_dropout_rate),
            nn.Linear(config.embedding_size, config.embedding_size),
        )

    def forward(self, input: Tensor) -> Tensor:
        """Map `[..., width]` to `[..., embedding_size]` unit vectors."""
        return normalize(full_precision(super().forward(input)), dim=-1)


class ListenerLayers(nn.Module):
    """The listener's own layers. It also uses the LSTM speaker's word embeddings and visual encoder."""

    def __init__(self, config: CommonConfig) -> None:
        super().__init__()
        self.reader = TextEncoder(config)
        self.objects = Tower(config.embedding_size, config)
        self.expressions = Tower(config.hidden_size, config)


class StandaloneListenerLayers(ListenerLayers):
    """A listener with word embeddings and a visual encoder of its own, which fits beside any speaker.

    Its arguments are those of `Speaker`.
    """

    def __init__(self, config: CommonConfig, vocabulary_size: int, widths: dict[str, int]) -> None:
        super().__init__(config)
        self.encoder = VisualEncoder(config, widths)
        self.embedding = nn.Embedding(vocabulary_size, config.embedding_size)


def cosines(expressions: Tensor, objects: Tensor) -> Tensor:
    """Compute the `[referents, n, m]` cosines of `[referents, n, width]` and `[referents, m, width]` unit vectors."""
    with no_autocast(expressions.device):  # A margin of 0.1 needs more than bfloat16's 8 bits.
        return expressions @ objects.to(expressions.dtype).mT
