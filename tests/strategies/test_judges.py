"""A reward is frozen, in evaluation mode, outside the optimiser and the checkpoints, and what it returns is checked."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from refgen.decoding import MinimumBayesRisk
from refgen.errors import RefgenError
from refgen.rewards import Cider, Reward, WeightedSum
from refgen.runs.folder import Run
from refgen.strategies import DirectPreference, GroupBaseline, MeanBaseline, MinimumRisk, Reinforce, SelfCritical
from refgen.text import PAD
from support import QUIET, Given, gradient, tiny_speaker, world
from support.cluster import assert_same_run, on_two_ranks
from support.matrices import first_quick
from support.workspace import STORED, move_in, train


def scorer():
    return nn.Sequential(nn.Embedding(100, 4), nn.Flatten(0, 2), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))


class Critic(Reward):
    """A reward with weights, batch norm and dropout, which it builds at the moment that `when` names."""

    def __init__(self, when="init"):
        super().__init__()
        self.when = when
        self.net = scorer() if when == "init" else None
        self.unregistered = [scorer()] if when == "unregistered" else []

    def prepare(self, context):
        if self.when == "prepare":
            self.net = scorer()

    @property
    def model(self):
        return self.unregistered[0] if self.unregistered else self.net

    def forward(self, candidates, batch):
        if self.model is None:
            self.net = scorer()
        return self.model(candidates).view(candidates.shape).mean(-1)


class Listed(MinimumRisk):
    """A user's strategy that keeps its reward in a plain list in a dict."""

    def __init__(self, reward):
        super().__init__()
        self.panel = {"critics": [reward]}

    def prepare(self, context):
        super().prepare(context)
        self.panel["critics"][0].prepare(context)

    def sequence_loss(self, candidates, log_probs, unrolling, batch):
        return -(self.panel["critics"][0](candidates, batch) * log_probs.sum(-1)).mean()


STRATEGIES = {
    "mrt": lambda reward: MinimumRisk(reward=reward),
    "a sum": lambda reward: MinimumRisk(reward=WeightedSum([Cider(), reward])),
    "shaping": lambda reward: Reinforce(reward=reward, shaping=True),
    "scst": lambda reward: SelfCritical(reward=reward),
    "grpo": lambda reward: Reinforce(GroupBaseline(), 4, reward=reward),
    "rloo": lambda reward: Reinforce(MeanBaseline(), 4, reward=reward, kl=0.05),
    "dpo": lambda reward: DirectPreference(4, reward=reward),
    "listed": Listed,
}
every_strategy = pytest.mark.parametrize("name", STRATEGIES)


def bound(strategy, engine="tree"):
    batch, context = world()
    strategy.bind(tiny_speaker(engine, dtype=torch.float32), context)
    return strategy.train(), batch


@every_strategy
@pytest.mark.parametrize("when", ["init", "prepare", "first call", "unregistered"])
def test_a_reward_is_frozen_and_outside_the_state(name, when):
    critic = Critic(when)
    strategy, batch = bound(STRATEGIES[name](critic))

    strategy.loss(batch).backward()

    assert all(weight.grad is None for weight in critic.model.parameters())
    assert critic.model[2].num_batches_tracked == 0
    assert torch.equal(critic(batch.targets, batch), critic(batch.targets, batch))
    assert {weight for weight in strategy.parameters() if weight.requires_grad} == set(strategy.speaker.parameters())
    assert {key.partition(".")[0] for key in strategy.state_dict()} <= {"speaker", "_seed_speaker"}
    strategy.load_state_dict(strategy.state_dict())


@every_strategy
def test_a_reward_follows_the_device_and_its_checks_read_no_value(name):
    critic = Critic()
    strategy, batch = bound(STRATEGIES[name](critic), "auto")
    assert strategy.to("meta").loss(batch.to("meta")).is_meta
    assert all(weight.is_meta for weight in critic.parameters())


def test_minimum_bayes_risk_judges_without_dropout():
    batch, context = world()
    decoder = MinimumBayesRisk(Critic("prepare"), 3)
    decoder.prepare(context)
    samples = batch.targets[:1].expand(2, -1, -1)
    assert len({str(decoder.choose(samples, batch)) for _ in range(10)}) == 1
    assert decoder.reward.net[2].num_batches_tracked == 0


def test_a_compiled_model_in_a_reward_is_not_compiled_at_every_call():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    critic, (batch, _) = Critic("unregistered"), world()
    critic.unregistered = [torch.compile(scorer(), backend=backend)]
    assert len({str(critic(batch.targets, batch)) for _ in range(6)}) == 1
    assert 1 <= len(graphs) <= 2


def test_a_reward_that_holds_the_speaker_is_refused():
    class Sharing(MinimumRisk):
        def prepare(self, context):
            super().prepare(context)
            self.reward.embedding = self.speaker.decoder.embedding

    with pytest.raises(RefgenError, match="Critic holds weights of the speaker"):
        bound(Sharing(reward=Critic()))


@pytest.mark.parametrize("name", ["freeze", "checkpointed", "require_finite", "state_buffers"])
def test_a_reward_may_have_an_attribute_of_any_name(name):
    critic = Critic()
    setattr(critic, name, True)
    strategy, batch = bound(MinimumRisk(reward=critic))

    strategy.loss(batch).backward()
    strategy.load_state_dict(strategy.state_dict())

    assert getattr(critic, name) is True
    assert not any(weight.requires_grad for weight in critic.parameters())


def test_refgen_does_not_call_the_freeze_of_a_reward():
    class Selective(Critic):
        def freeze(self, layer):
            self.net[layer].requires_grad_(False)

    batch, context = world()
    decoder = MinimumBayesRisk(Selective(), 3)
    decoder.prepare(context)
    decoder.choose(batch.targets, batch)

    assert not any(weight.requires_grad for weight in decoder.reward.parameters())


def test_the_base_class_leaves_every_other_public_name_to_a_reward():
    added = set(dir(Reward)) - set(dir(nn.Module))
    assert {name for name in added if not name.startswith("_")} == {"prepare"}


class Odd(Reward):
    """The candidates' lengths, as `change` returns them."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, candidates, batch):
        return self.change((candidates != PAD).sum(-1).float())


@every_strategy
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda lengths: lengths.mean(1), r"shape \[2\], and \[2, \d+\] is needed"),
        (lambda lengths: lengths[..., None], r"shape \[2, \d+, 1\], and"),
        (torch.Tensor.tolist, "returned list"),
        (torch.Tensor.numpy, "returned ndarray"),
        (lambda lengths: None, "returned None"),
        (lambda lengths: lengths / 0, "not finite"),
        (lambda lengths: (-lengths).sqrt(), "not finite"),
    ],
)
def test_a_wrong_reward_is_named_at_the_first_step(name, change, problem):
    strategy, batch = bound(STRATEGIES[name](Odd(change)))
    with pytest.raises(RefgenError, match=f"The reward Odd .*{problem}"):
        strategy.loss(batch)


@every_strategy
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_other_numbers_count_as_float32(name, dtype):
    def step(dtype):
        strategy, batch = bound(STRATEGIES[name](Odd(lambda lengths: (lengths > 2).to(dtype))))
        return gradient(strategy.loss(batch), strategy.speaker)

    assert torch.equal(step(dtype), step(torch.float32))


def test_an_absent_candidate_may_get_any_reward():
    def step(change):
        strategy, batch = bound(MinimumRisk(3, reward=Odd(change), search=Given(candidates)))
        return gradient(strategy.loss(batch), strategy.speaker)

    candidates = torch.tensor([[4, 5, 6], [5, 3, PAD], [PAD] * 3]).expand(2, -1, -1)
    assert torch.equal(step(lambda lengths: 1 / lengths), step(lambda lengths: 1 / lengths.clamp(min=1)))


PLUGIN = """
import os

import torch
from torch import nn

from refgen.rewards import Reward


class Eager(Reward):
    def __init__(self):
        super().__init__()
        self.net = self.build()
        self.register_buffer("table", torch.randn(100))
        self.register_buffer("calls", torch.zeros(()))

    def build(self):
        return nn.Sequential(nn.Embedding(100, int(os.environ.get("WIDTH", 2))), nn.Dropout(0.5))

    def forward(self, candidates, batch):
        self.calls += 1
        return self.net(candidates).mean((-1, -2)) + self.table[candidates].mean(-1) / self.calls


class Lazy(Eager):
    def __init__(self):
        super().__init__()
        self.net = None

    def forward(self, candidates, batch):
        self.net = self.net or self.build()
        return self.net(candidates).mean((-1, -2)) + torch.rand(candidates.shape[:2])


class LazyLayer(Eager):
    def build(self):
        return nn.Sequential(nn.Embedding(100, 2), nn.LazyLinear(2))


class Failing(Eager):
    def forward(self, candidates, batch):
        return super().forward(candidates, batch) / (self.calls != int(os.environ["FAILS_AT"]))
"""


CALLS = "reward.rewards.1.calls"


@pytest.fixture
def command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(move_in(tmp_path))
    Path("critics.py").write_text(PLUGIN)
    cli("extract", "data/scenes", "--backbone=thumbnail")

    def command(reward, out, *flags, recipe="mrt"):
        return train(recipe, out, "--plugins=critics.py", f"--strategy.reward={reward}", *flags)

    return command


@pytest.mark.parametrize(("reward", "kept"), first_quick([("Eager", {CALLS}), ("Lazy", set()), ("LazyLayer", {CALLS})]))
def test_a_run_resumes_exactly_without_the_weights_of_its_reward(cli, command, reward, kept):
    reward = f"cider+critics.{reward}"
    cli(*command(reward, "whole"))
    cli(*command(reward, "broken", "--trainer.max_epochs=1"))
    cli(*command(reward, "broken"))

    assert_same_run(Run(Path("broken")), Run(Path("whole")))
    stored = torch.load(Run(Path("whole")).last)
    speaker = {key for key in stored["state_dict"] if key.startswith("speaker.")}
    assert stored["state_dict"].keys() - speaker == kept
    assert len(stored["optimizer_states"][0]["param_groups"][0]["params"]) == len(speaker)


@pytest.mark.system
def test_two_ranks_resume_exactly_without_the_weights_of_their_rewards(command):
    def case(out, *flags):
        return command("critics.Eager+critics.Lazy+critics.LazyLayer", out, *flags), {}

    cases = {"whole": case("whole"), "begun": case("broken", "--trainer.max_epochs=1"), "resumed": case("broken")}
    log = Path("log").resolve()
    assert on_two_ranks(cases, Path.cwd(), log) == [0, 0], log.read_text()
    assert [torch.load(f"{name}.0.pt")["status"] for name in cases] == [0, 0, 0], log.read_text()
    assert_same_run(Run(Path("broken")), Run(Path("whole")))
    assert torch.equal(torch.load("resumed.0.pt")["weights"], torch.load("resumed.1.pt")["weights"])


@pytest.mark.parametrize("reward", first_quick(["Eager", "Lazy"]))
def test_a_run_does_not_resume_with_other_weights_in_its_reward(cli, command, monkeypatch, reward):
    cli(*command(f"cider+critics.{reward}", "run", "--trainer.max_epochs=1"))
    before = Run(Path("run")).last.read_bytes()
    monkeypatch.setenv("WIDTH", "3")
    message = cli.refuses(*command(f"cider+critics.{reward}", "run"))
    assert f"The reward {reward}" in message
    assert "other weights" in message
    assert Run(Path("run")).last.read_bytes() == before


@pytest.mark.parametrize("recipe", first_quick(["dpo", "mrt"]))
@pytest.mark.parametrize("step", first_quick([3, 1]))
def test_a_reward_that_is_not_finite_on_a_gpu_is_named_before_a_save(cli, command, monkeypatch, recipe, step):
    """On a GPU no step reads the flag. DPO only ranks by the reward, so its loss stays finite."""
    monkeypatch.setattr("refgen.rewards.base._READ_AT_ONCE", ())
    monkeypatch.setenv("FAILS_AT", str(step))
    message = cli.refuses(*command("cider+critics.Failing", "run", "--checkpoints.minutes=0", recipe=recipe))
    assert "The reward Failing gave a value that is not finite" in message
    last = Run(Path("run")).last
    assert (torch.load(last)["global_step"] if last.exists() else 0) == step - 1


def test_a_run_whose_reward_03_trained_keeps_the_moments_of_its_speaker(cli, tmp_path, monkeypatch):
    shutil.copytree(STORED.with_name("0.3"), tmp_path, dirs_exist_ok=True)
    for file in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")]:
        file.write_text(file.read_text().replace("/elsewhere", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    run = Run(Path("runs/critic"))
    before = torch.load(run.last)
    more = ["--trainer.max_epochs=20", f"--trainer.max_steps={before['global_step'] + 1}", "--plugins=critic.py"]

    assert "trained this run's reward" in cli("train", run.config_file, *more, *QUIET).err

    after = torch.load(run.last)
    assert after["state_dict"].keys() == before["state_dict"].keys() - {"reward.table.weight"}
    _, *earlier = before["optimizer_states"][0]["state"].values()  # The reward's one weight came first.
    for old, new in zip(earlier, after["optimizer_states"][0]["state"].values(), strict=True):
        step_gradient = (new["exp_avg"] - 0.9 * old["exp_avg"]) / 0.1
        expected = 0.999 * old["exp_avg_sq"] + 0.001 * step_gradient.square()
        torch.testing.assert_close(new["exp_avg_sq"], expected, rtol=1e-3, atol=1e-12)
