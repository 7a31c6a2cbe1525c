"""The listener (Yu et al. 2017): objects and expressions as unit vectors, whose cosine says how well they match."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from refgen.models.config import SpeakerConfig
from refgen.models.decoder import full_precision
from refgen.models.tokens import continues


class Reader(nn.LSTM):
    """Sums up an expression as an LSTM's state after its last word."""

    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__(config.embedding_size, config.hidden_size, batch_first=True)

    def read(self, embedding: nn.Embedding, sequences: Tensor) -> Tensor:
        """`[..., max_length]` ids in, `[..., hidden_size]` out. An absent sequence gives zeros."""
        tokens = sequences.flatten(0, -2)
        lengths = continues(tokens).sum(-1)
        if tokens.device.type == "cpu":  # most positions are padding, and here there is no device to wait for
            (kept,) = lengths.nonzero(as_tuple=True)
            states = self.weight_ih_l0.new_zeros(len(tokens), self.hidden_size)
            if len(kept):
                packed = pack_padded_sequence(tokens[kept], lengths[kept], batch_first=True, enforce_sorted=False)
                with torch.autocast("cpu", enabled=False):
                    states = states.index_copy(0, kept, self(packed._replace(data=embedding(packed.data)))[1][0][0])
        else:
            states = self.padded(embedding, tokens, lengths)
        return states.view(*sequences.shape[:-1], -1)

    def padded(self, embedding: nn.Embedding, tokens: Tensor, lengths: Tensor) -> Tensor:
        """With fixed shapes."""
        last = torch.arange(1, tokens.shape[1] + 1, device=tokens.device) == lengths[:, None]
        return (self(embedding(tokens))[0] * last[..., None]).sum(1)


class Tower(nn.Sequential):
    def __init__(self, width: int, config: SpeakerConfig) -> None:
        size = config.embedding_size
        super().__init__(nn.Linear(width, size), nn.ReLU(), nn.Dropout(config.visual_rate), nn.Linear(size, size))

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.normalize(full_precision(super().forward(input)), dim=-1)


class Listener(nn.Module):
    """What the listener has of its own. It shares the speaker's word embeddings and visual encoder."""

    def __init__(self, config: SpeakerConfig) -> None:
        super().__init__()
        self.reader = Reader(config)
        self.objects, self.expressions = Tower(config.embedding_size, config), Tower(config.hidden_size, config)


def cosines(expressions: Tensor, objects: Tensor) -> Tensor:
    """`[referents, n, width]` and `[referents, m, width]` unit vectors in, `[referents, n, m]` out."""
    device = expressions.device.type
    # Margins of 0.1 need more than bfloat16's 8 bits.
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        return expressions @ objects.to(expressions.dtype).mT
