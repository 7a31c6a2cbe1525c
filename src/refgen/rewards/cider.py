"""CIDEr-D on tensors."""

import torch
from torch import Tensor

from refgen.models import Batch
from refgen.models.tokens import present, with_end, without_end
from refgen.rewards.base import Context, Reward
from refgen.rewards.ngrams import DocumentFrequencies, occurrences, trim
from refgen.text import END, PAD

_ORDERS = 4
_SIGMA = 6.0


class Cider(Reward):
    """CIDEr-D (Vedantam et al. 2015) as pycocoevalcap computes it, with the training split's frequencies.

    Args:
        count_end: Treat the end token as a word, as captioning code does to discourage endings like "man in".
            The reward is then no longer the reported score.
    """

    def __init__(self, count_end: bool = False) -> None:
        super().__init__()
        self.count_end = count_end

    def prepare(self, context: Context) -> None:
        self.idf = DocumentFrequencies(self._references(context.references), len(context.lexicon), _ORDERS)

    def _references(self, references: Tensor) -> Tensor:
        return with_end(references, references.shape[-1] + 1) if self.count_end else references

    def _candidates(self, candidates: Tensor) -> Tensor:
        if not self.count_end:
            return without_end(candidates)
        at_limit = candidates[..., -1:] > END  # there END is implied
        return torch.cat([candidates, torch.where(at_limit, END, PAD)], dim=-1)

    def forward(self, candidates: Tensor, batch: Batch) -> Tensor:
        ours, theirs = trim(self._candidates(candidates)), trim(self._references(batch.references))
        weight, own, our_norm = self._vector(ours)
        their_norm = self._vector(theirs)[2]
        shared = occurrences(ours[:, :, None], theirs[:, None], _ORDERS)  # [orders, referents, n, refs, positions]
        # Sums run over positions, so an n-gram that a candidate holds `own` times is divided by `own`.
        clipped = torch.minimum(own[..., None, :], shared) * shared
        overlap = (clipped * (weight / own.clamp(min=1))[..., None, :]).sum(-1)
        norms = our_norm[..., None] * their_norm[..., None, :]
        cosine = (overlap / norms.where(norms > 0, 1)).mean(0)
        gap = _bigrams(ours)[..., None] - _bigrams(theirs)[:, None]
        similarity = cosine * torch.exp(-gap.square() / (2 * _SIGMA**2))
        return 10 * similarity.sum(-1) / present(theirs).sum(-1, keepdim=True).clamp(min=1)

    def _vector(self, sequences: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Squared idf and count of the n-gram at each position, and the norm of each order's tf-idf vector."""
        weight, own = self.idf(sequences).square(), occurrences(sequences, sequences, _ORDERS)
        return weight, own, (weight * own).sum(-1).sqrt()


def _bigrams(sequences: Tensor) -> Tensor:
    """pycocoevalcap's length penalty counts bigrams, not words."""
    return ((sequences != PAD).sum(-1) - 1).clamp(min=0).float()
