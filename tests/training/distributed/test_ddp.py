"""Two CPU ranks against one process. One pair of processes runs every case."""

import signal
from pathlib import Path

import pytest
import torch

from refgen.config.shipped import shipped
from refgen.locks import locked
from refgen.runs.folder import Run
from support import ROOT, cluster
from support.cluster import assert_same_run, column, finish, start
from support.workspace import move_in, rows_of, sweep

pytestmark = pytest.mark.system

# Beam search finds the same candidates on any rank. The rate is so low that each step sees the same weights.
BEAM, NO_DROPOUT = "--strategy.search=beam", "--speaker.dropout=0 --speaker.visual_dropout=0 --optimizer.visual_lr=null"
GRADIENTS = {
    "mle": "mle",
    "soft-targets": "soft-targets",
    "word-distance": "word-distance",
    "reinforce": f"reinforce {BEAM} --strategy.shaping=true",
    "scst": f"scst {BEAM} --strategy.baseline=mean --strategy.samples=3 --strategy.alpha=0.5",
    "mrt": f"mrt {BEAM} --strategy.alpha=0.5 --strategy.offline=true --trainer.accumulate_grad_batches=2",
    "slr": f"slr {NO_DROPOUT} --strategy.reinforcer_epochs=1",
    "listener": f"listener {NO_DROPOUT}",
    "plugin": f"{ROOT}/docs/examples/best_of_n.yaml {BEAM}",
    "transformer": "transformer --speaker.dropout=0",
    "transformer mrt": f"mrt {BEAM} --strategy.alpha=0.5 --speaker.dropout=0 --speaker.kind=transformer",
    "one row": "mle --trainer.limit_train_batches=2",
}
RECIPES = [name for name in shipped("recipe") if name not in ("best", "vlm")]  # mrt with other parts, and in test_fsdp
OWN_WEIGHTS = ("slr", "listener", "scene-listener")


@pytest.fixture(scope="module")
def folder(toy, on_toy, seed_run, transformer_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")

    def command(words, out, *flags):
        recipe, *own = words.split()
        seed = transformer_run if "transformer" in words else seed_run
        seeded = [] if recipe in OWN_WEIGHTS else [f"--init_from={seed.path}"]
        small = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=3", "--data.batch_size=7"]
        return ["train", recipe, *on_toy, *seeded, *small, *own, *flags, f"--out={folder / out}"]

    def gradients(where):
        cases = {}
        for name, words in GRADIENTS.items():
            size = len(toy.split("train")) - 1 if name == "one row" else 7
            flags = ["--optimizer.lr=1e-15", f"--data.batch_size={size}"]
            options = {"fixed": True, "validation_batch": 512 if name == "one row" else 67}
            cases[name] = command(words, f"{name}.{where}", *flags), options
        return cases

    cases = gradients("ranks") | {f"{name} as it is": (command(name, name), {}) for name in RECIPES}
    longer = "mrt --trainer.max_epochs=2 --speaker.dropout=0.2 --trainer.log_every_n_steps=5"
    cases |= {
        "whole": (command(longer, "whole"), {}),
        "stopped": (command(longer, "broken"), {"stop_at": 3}),
        "resumed": (command(longer, "broken"), {"nodes": 2}),
        "finished": (command(longer, "broken"), {}),
        "stopped again": (command(longer, "fewer"), {"stop_at": 3}),
        "slr stopped": (command("slr", "slr broken"), {"stop_at": 1}),
        "slr resumed": (command("slr", "slr broken"), {}),
        "heard as it is": (command("mrt", "heard", f"--strategy.reward=cider+listener({folder / 'listener'})"), {}),
        "diverged": (command("mle --optimizer.lr=1e38", "diverged"), {}),
    }
    log = folder / "log"
    assert cluster.on_two_ranks(cases, folder, log) == [0, 0], log.read_text()
    single = gradients("alone") | {"fewer": (command(longer, "fewer"), {})}
    assert finish(start(cluster.alone, single, folder, log=log)) == [0], log.read_text()
    return folder


def seen(folder, name, where=0):
    return torch.load(folder / f"{name}.{where}.pt")


def test_two_ranks_give_the_gradient_and_the_scores_of_one_process(folder):
    for name in GRADIENTS:
        ranks, alone = seen(folder, name), seen(folder, name, "alone")
        assert (ranks["status"], alone["status"]) == (0, 0), (folder / "log").read_text()
        assert any(abs(factor - 1) > 1e-3 for factor in ranks["per_token"]), name  # the ranks' token counts differ
        pairs = list(zip(ranks["gradients"], alone["gradients"], strict=True))
        worst = max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)
        print(f"{name}: the gradients of {len(pairs)} steps differ by at most {worst:.1e} of their length")
        assert worst < 1e-5, name

        runs = Run(folder / f"{name}.ranks"), Run(folder / f"{name}.alone")
        assert column(runs[0], "train/loss") == pytest.approx(column(runs[1], "train/loss"), rel=1e-4), name
        scores = [{key: value for key, value in run.metrics()[0].items() if key.startswith("val/")} for run in runs]
        assert scores[0] == scores[1] != {}, name


def test_every_recipe_trains_and_both_ranks_end_with_the_same_weights(folder):
    for name in [*RECIPES, "heard"]:
        first, second = (seen(folder, f"{name} as it is", rank) for rank in range(2))
        assert (first["status"], second["status"]) == (0, 0), name
        assert all(gradient.norm() > 0 for gradient in first["gradients"]), name
        assert torch.equal(first["weights"], second["weights"]), name
        assert [start["processes"] for start in Run(folder / name).record()["starts"]] == [2], name


def test_a_signal_to_one_rank_stops_both_at_a_step_that_resumes_exactly(folder):
    assert [seen(folder, "stopped", rank)["status"] for rank in range(2)] == [143, 0]
    assert [len(seen(folder, name)["gradients"]) for name in ("stopped", "resumed", "finished")] == [4, 2, 0]
    assert_same_run(Run(folder / "broken"), Run(folder / "whole"))
    assert len(seen(folder, "slr resumed")["gradients"]) == 1
    assert_same_run(Run(folder / "slr broken"), Run(folder / "slr"))


def test_one_process_takes_over_from_two_within_an_epoch(folder):
    assert len(seen(folder, "fewer", "alone")["gradients"]) == 2
    assert column(Run(folder / "fewer"), "step") == column(Run(folder / "whole"), "step")


def test_a_loss_that_is_not_finite_stops_both_ranks(folder):
    assert [seen(folder, "diverged", rank)["status"] for rank in range(2)] == [1, 1]


def disturbed(on_toy, tmp_path, act):
    """Start a run of two ranks that would take minutes, and disturb it. Gives the exit status, the run and the log."""
    run, log = Run(tmp_path / "run"), tmp_path / "log"
    command = ["train", "mle", *on_toy, "--trainer.devices=2", "--data.batch_size=2", "--checkpoints.minutes=0"]
    (status,) = finish(start(cluster.disturbed_launch, [*command, "--out", run.path], run, act, log=log))
    with locked(run.path, wait=True):  # no rank trains on
        assert torch.load(run.last)["global_step"] < 1000
    assert "Traceback" not in log.read_text()
    return status, run, log.read_text().splitlines()


def test_it_starts_its_own_ranks_and_names_one_that_dies(on_toy, tmp_path):
    status, _, lines = disturbed(on_toy, tmp_path, "kill a rank")
    assert (status, lines[-1].startswith("error: Rank 1 has stopped: signal 9")) == (1, True), lines


def test_a_signal_to_the_command_reaches_the_ranks_and_they_save(on_toy, tmp_path):
    status, run, lines = disturbed(on_toy, tmp_path, "warn the launcher")
    assert (status, lines[-2]) == (143, f"Saved step {torch.load(run.last)['global_step']} in {run.last}.")


@pytest.mark.slow
def test_the_ranks_end_with_the_command(on_toy, tmp_path):
    assert disturbed(on_toy, tmp_path, "kill the launcher")[0] == -signal.SIGKILL


def test_a_sweep_on_two_ranks_outlives_a_trial_that_they_refuse(tmp_path, monkeypatch):
    monkeypatch.chdir(move_in(tmp_path))
    command, log = sweep("mle", "data.min_count", [99999, 1], "--trainer.devices=2"), tmp_path / "log"
    assert finish(start(cluster.refgen, *command, log=log)) == [1]
    assert "Lower --data.min_count" in log.read_text().splitlines()[-1]
    assert [row["state"] for row in rows_of("swept/sweep.csv")] == ["failed", "finished"]
    assert Run(Path("swept/min_count=1")).record()["starts"][0]["processes"] == 2
