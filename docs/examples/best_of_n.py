from refgen.strategies import SequenceStrategy


class BestOfN(SequenceStrategy):
    """Draw n expressions, and imitate the one with the highest reward."""

    def __init__(self, n: int = 5, **kwargs):
        super().__init__(**kwargs)
        self.n = n

    def propose(self, unrolling, batch):
        return self.search(unrolling, self.n)

    def sequence_loss(self, candidates, log_probs, unrolling, batch):
        rewards, best = self.reward(candidates, batch).max(1, keepdim=True)
        self.track("best_reward", rewards)
        return -log_probs.sum(-1).gather(1, best).mean()
