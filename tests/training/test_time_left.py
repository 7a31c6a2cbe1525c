"""The line that says how long a run may still take, on a clock that only the steps and the reinforcer advance."""

from types import SimpleNamespace

import pytest

from refgen.strategies import SpeakerListenerReinforcer, Strategy
from refgen.training.callbacks import time_left


@pytest.fixture
def lines(cli, on_toy, tmp_path, monkeypatch):
    """Train `slr` for up to two epochs of three steps. A step takes five minutes, and the reinforcer an hour."""
    spent = []
    step = Strategy.training_step

    def slow_step(*arguments):
        spent.append(300)
        return step(*arguments)

    monkeypatch.setattr(time_left, "time", SimpleNamespace(monotonic=lambda: sum(spent)))
    monkeypatch.setattr(Strategy, "training_step", slow_step)
    monkeypatch.setattr(SpeakerListenerReinforcer, "pretrain_reinforcer", lambda *_: spent.append(3600))

    def train(*flags):
        budget = ["--trainer.max_epochs=2", "--trainer.limit_train_batches=3"]
        printed = cli("train", "slr", *on_toy, *budget, *flags, "--out", tmp_path / "run")
        return [line for line in printed.err.splitlines() if line.startswith("step ")]

    return train


def test_the_time_left_follows_the_steps_alone_and_ends_at_max_steps(lines):
    assert lines("--trainer.max_steps=3")[:2] == [
        "step 1 of at most 3, with up to 10:00 left",
        "step 2 of at most 3, with up to 05:00 left",
    ]


@pytest.mark.system
@pytest.mark.parametrize(
    ("flags", "total"),
    [
        ([], 6),
        (["--trainer.max_steps=9"], 6),
        (["--trainer.max_steps=1", "--trainer.min_steps=2"], 2),
        (["--trainer.max_steps=1", "--trainer.min_epochs=1"], 3),
    ],
)
def test_the_last_step_is_the_one_that_was_announced(lines, flags, total):
    assert lines(*flags)[-1].startswith(f"step {total} of at most {total},")
