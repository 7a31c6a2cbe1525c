"""What a reward is, and sums of rewards."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from refgen.errors import RefgenError, require
from refgen.metrics.meteor import MeteorProcess
from refgen.models import Batch
from refgen.models.scenes import Scenes
from refgen.runs.folder import Run
from refgen.text import Vocabulary


def _no_scenes(run: Run | None) -> Scenes:
    raise RefgenError("This context has no scenes, which listeners and reinforcers need. Use refgen train.")


@dataclass(frozen=True)
class Context:
    """What a part may learn from before it is used. It holds the training split and no other."""

    vocabulary: Vocabulary
    """The speaker's."""
    lexicon: Vocabulary
    """The speaker's vocabulary followed by the rare training words. It decodes references too."""
    references: Tensor
    """`[referents, references, words]`, as in a batch."""
    meteor: MeteorProcess
    """The process that validation uses too."""
    scenes: Callable[[Run | None], Scenes] = _no_scenes
    """Loads every object of the training images, with the features that a run takes, or for None this one."""


class Reward(nn.Module, ABC):
    """Higher is better. A candidate's reward must not depend on the rest of the batch."""

    def prepare(self, context: Context) -> None:
        """Called once, before the first batch. Keep tensors as buffers, so that they follow the device."""

    @abstractmethod
    def forward(self, candidates: Tensor, batch: Batch) -> Tensor:
        """`[referents, n, max_length]` token ids in, `[referents, n]` float32 out.

        With shaping, candidates include prefixes, which have no END. What an absent one gets is ignored.
        """


class WeightedSum(Reward):
    """A weighted sum of rewards.

    Args:
        rewards: The terms.
        weights: One for each term. By default each is 1.
    """

    def __init__(self, rewards: list[Reward], weights: list[float] | None = None) -> None:
        super().__init__()
        self.weights = [1.0] * len(rewards) if weights is None else list(weights)
        require(
            len(rewards) == len(self.weights) > 0 and all(map(math.isfinite, self.weights)),
            f"A sum of {len(rewards)} rewards has the weights {self.weights}. Give one finite weight for each.",
        )
        self.rewards = nn.ModuleList(rewards)

    def prepare(self, context: Context) -> None:
        for reward in self.rewards:
            assert isinstance(reward, Reward)
            reward.prepare(context)

    def forward(self, candidates: Tensor, batch: Batch) -> Tensor:
        terms = zip(self.weights, self.rewards, strict=True)
        return torch.stack([weight * reward(candidates, batch) for weight, reward in terms]).sum(0)
