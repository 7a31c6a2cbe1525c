"""The decoding options of `evaluate`, and the name that they give to its files and signature."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refgen import rewards
from refgen.data.limits import check_sequences
from refgen.decoding import Beam, Greedy, MinimumBayesRisk, Policy, Sampling, Search
from refgen.decoding.steering import Steering
from refgen.errors import require
from refgen.rewards.names import reward_spec

_MBR_REWARDS = ("Cider", "Bleu", "Meteor", "WordMover", "WeightedSum")


@dataclass(frozen=True)
class Decoding:
    """A choice of decoder. It is greedy unless one of `beam`, `sample` and `mbr` is set."""

    beam: int | None = None
    """The width of a beam search."""
    sample: bool = False
    """Whether to draw one expression at random."""
    mbr: int | None = None
    """The number of random draws that minimum Bayes risk chooses from."""
    reward: str | None = None
    """What minimum Bayes risk compares the draws by, such as `cider+0.5*bleu`."""
    policy: Policy = Policy()  # noqa: RUF009 - it is frozen
    """The distribution of random draws."""
    seed: int | None = None
    rerank: Path | None = None
    """The listener, of any kind, that chooses among the beam's expressions."""
    looks: bool = False
    """Whether to choose among the beam's expressions by what the referent's crop shows."""
    steering: Steering = Steering()  # noqa: RUF009 - it is frozen

    def __post_init__(self) -> None:
        chosen = [self.beam is not None, self.sample, self.mbr is not None]
        require(chosen.count(True) <= 1, "--beam, --sample and --mbr are different decoders. Choose one.")
        require(
            self.random or (self.policy == Policy() and self.seed is None),
            "--temperature, --top-k, --top-p and --seed only apply to sampling. Add --sample or --mbr N.",
        )
        require(self.mbr is not None or self.reward is None, "--reward only applies to MBR decoding. Add --mbr N.")
        require(
            self.rerank is None or (self.beam or 0) > 1,
            "--rerank chooses among the expressions of a beam. Give it --beam 2 or wider, and no other decoder.",
        )
        require(
            not self.looks or (self.beam or 0) > 1,
            "--looks chooses among the expressions of a beam. Give it --beam 2 or wider, and no other decoder.",
        )
        require(not (self.looks and self.rerank), "A split is decoded with --looks or --rerank. Choose one.")
        check_sequences(self.sequences, "--mbr" if self.mbr else "--beam")
        require(0 <= (self.seed or 0) < 2**32, f"--seed is {self.seed}. It must be from 0 to {2**32 - 1}.")

    @property
    def random(self) -> bool:
        """Whether the decoder draws at random."""
        return self.sample or self.mbr is not None

    @property
    def sequences(self) -> int:
        """The number of sequences that the decoder holds for each referent."""
        return self.beam or self.mbr or 1

    @property
    def name(self) -> str:
        """The decoder's name in files and signatures, such as `beam3` or `sample-t0.7-seed2`."""
        return self._search_name + self.steering.name

    @property
    def _search_name(self) -> str:
        if self.looks:
            return f"beam{self.beam}-looks"
        if self.beam is not None:
            return f"beam{self.beam}-reranked" if self.rerank else f"beam{self.beam}"
        if not self.random:
            return "greedy"
        reward = (self.reward or "cider").replace(" ", "").replace("*", "x").lower()
        words = ["sample" if self.sample else f"mbr{self.mbr}-{reward}"]
        if self.policy.temperature != 1:
            words.append(f"t{self.policy.temperature:g}")
        if self.policy.top_k:
            words.append(f"k{self.policy.top_k}")
        if self.policy.top_p != 1:
            words.append(f"p{self.policy.top_p:g}")
        words.append(f"seed{self.seed or 0}")
        return "-".join(words)

    def build(self) -> Search | MinimumBayesRisk:
        """Build the decoder. The reward of minimum Bayes risk is still to be prepared."""
        if not self.random:
            return Greedy() if self.beam is None else Beam(self.beam)
        sampling = Sampling(**vars(self.policy))
        if self.mbr is None:
            return sampling
        return MinimumBayesRisk(_build_reward(reward_spec(self.reward or "cider")), self.mbr, sampling)


def _build_reward(spec: dict[str, Any]) -> rewards.Reward:
    """Build a reward from its `class_path` and `init_args`. It must be one that compares texts alone."""
    package, _, name = spec["class_path"].rpartition(".")
    arguments = dict(spec.get("init_args", {}))
    require(
        package == rewards.__name__ and name in _MBR_REWARDS and "run" not in arguments,
        f"--reward {spec['class_path']}: evaluate takes cider, bleu, meteor, wmd and sums of them.",
    )
    if "rewards" in arguments:
        arguments["rewards"] = [_build_reward(term) for term in arguments["rewards"]]
    return getattr(rewards, name)(**arguments)
