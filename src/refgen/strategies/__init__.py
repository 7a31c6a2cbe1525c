"""One LightningModule for each way to train the speaker."""

from refgen.strategies.base import Strategy
from refgen.strategies.baselines import Baseline, GreedyBaseline, MeanBaseline, NoBaseline, SampleBaseline
from refgen.strategies.minimum_risk import MinimumRisk
from refgen.strategies.mle import MLE
from refgen.strategies.reinforce import Reinforce, SelfCritical
from refgen.strategies.sequence import SequenceStrategy

__all__ = [
    "MLE",
    "Baseline",
    "GreedyBaseline",
    "MeanBaseline",
    "MinimumRisk",
    "NoBaseline",
    "Reinforce",
    "SampleBaseline",
    "SelfCritical",
    "SequenceStrategy",
    "Strategy",
]
