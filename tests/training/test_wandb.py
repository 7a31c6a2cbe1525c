"""Logging with the real W&B client."""

import json
import os
import signal

import pytest
from PIL import Image

from refgen.features.pictures import Photos
from refgen.runs.folder import Run
from refgen.training import wandb_run
from support.cluster import assert_same_run, at_step, outside_slurm, signalled
from support.wandb import Online, offline_runs, own_wandb

SHORT = ["--trainer.limit_train_batches=3", "--trainer.max_epochs=2", "--trainer.log_every_n_steps=2"]


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    for name in os.environ.keys() - outside_slurm(os.environ).keys():
        monkeypatch.delenv(name)
    with own_wandb(tmp_path / "home") as requests:
        yield requests


def assert_holds_the_metrics(logged, run):
    rows = run.metrics()
    for name in {name for row in rows for name in row if "/" in name}:
        kind = str if name == "val/samples" else float
        assert logged.column(name) == [(int(row["step"]), kind(row[name])) for row in rows if name in row], name


@pytest.mark.system
def test_two_trainings_give_two_runs_with_their_own_values(cli, toy, on_toy, seed_run, tmp_path, requests):
    runs = {0.25: Run(tmp_path / "low"), 0.75: Run(tmp_path / "high")}
    command = ["train", "mrt", *on_toy, *SHORT, "--init_from", seed_run.path, "--wandb.mode=offline"]
    for alpha, run in runs.items():
        cli(*command, "--wandb.group=mixes", "--wandb.project=mine", "--strategy.alpha", alpha, "--out", run.path)
    for alpha, run in runs.items():
        (logged,) = offline_runs(run)
        names = logged.run.run_id, logged.run.display_name, logged.run.run_group, logged.run.project
        assert names == (run.record()["id"], run.path.name, "mixes", "mine")
        strategy = logged.config["strategy"]
        assert (strategy["alpha"], logged.config["optimizer"]["lr"], logged.exit_code) == (alpha, 5e-5, 0)
        assert strategy["class_path"] == "refgen.strategies.MinimumRisk"
        assert not any("." in key for key in logged.config)
        assert_holds_the_metrics(logged, run)
        assert logged.summary["val/cider"] == max(cider for step, cider in logged.column("val/cider") if step)

        tables = logged.column("val/examples.path")
        assert [step for step, _ in tables] == [0, 3, 6]
        table = json.loads((logged.folder / "files" / tables[-1][1]).read_text())
        assert table["columns"] == ["ref_id", "image", "expression", "references"]
        shown = [f"{ref_id}: {said} ({references.split(' | ')[0]})" for ref_id, _, said, references in table["data"]]
        assert " | ".join(shown) == run.metrics()[-1]["val/samples"]
    assert not requests


@pytest.mark.system
def test_a_resumed_training_is_the_same_run_and_holds_every_step_once(cli, on_toy, tmp_path):
    run = Run(tmp_path / "run")
    command = ["train", "mle", *on_toy, *SHORT, "--wandb.mode=offline", "--out", run.path]
    with signalled(3, signal.SIGTERM):
        assert cli.run(*command).code == 143
    (first,) = offline_runs(run)
    cli(*command)
    (second,) = offline_runs(run)
    assert (first.run.run_id, second.exit_code) == (second.run.run_id, 0)
    assert_holds_the_metrics(second, run)


@pytest.mark.system
def test_starts_within_one_second_leave_one_folder_to_sync(cli, on_toy, tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.Settings.timespec", property(lambda _: "20270101_000000"))
    run = Run(tmp_path / "run")
    command = ["train", "mle", *on_toy, *SHORT, "--wandb.mode=offline", "--out", run.path]
    for step in (1, 3):
        with signalled(step, signal.SIGTERM):
            assert cli.run(*command).code == 143
    cli(*command)
    (logged,) = offline_runs(run)
    assert logged.folder.name.startswith("offline-run-20270101_000000-")
    assert_holds_the_metrics(logged, run)
    assert len(list((run.path / "wandb" / "superseded").iterdir())) == 2


@pytest.mark.system
def test_resuming_online_logs_each_step_once_also_from_an_earlier_checkpoint(cli, on_toy, tmp_path):
    run, online = Run(tmp_path / "run"), Online()
    command = ["train", "mle", *on_toy, *SHORT, "--trainer.max_epochs=3", "--trainer.log_every_n_steps=1"]
    command += ["--validation.samples=0", "--wandb.mode=online", "--out", run.path]
    with own_wandb(tmp_path / "home", online):
        os.environ["WANDB_API_KEY"] = "0" * 40
        with at_step(5, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
            cli(*command)
        assert [step for step, _ in online.column("train/loss")] == [1, 2, 3, 4, 5]
        assert "at step 3:" in cli(*command).err
    assert_holds_the_metrics(online, run)
    assert not offline_runs(run)


@pytest.mark.system
@pytest.mark.parametrize("sweep", ["sweep123", None])
def test_a_signal_gives_an_agents_trial_back_to_its_sweep(cli, on_toy, tmp_path, sweep):
    online, command = Online(), ["train", "mle", *on_toy, *SHORT, "--validation.samples=0", "--wandb.mode=online"]
    with own_wandb(tmp_path / "home", online), signalled(1, signal.SIGTERM):
        os.environ.update({"WANDB_API_KEY": "0" * 40} | ({"WANDB_SWEEP_ID": sweep} if sweep else {}))
        assert cli.run(*command, "--out", tmp_path / "run").code == 143
    assert online.column("train/loss") and online.preempted == bool(sweep)


@pytest.mark.system
@pytest.mark.parametrize("trouble", ["no key", "outage"])
def test_without_a_key_or_a_server_it_logs_offline(cli, on_toy, tmp_path, monkeypatch, requests, trouble):
    if trouble == "outage":
        os.environ["WANDB_API_KEY"] = "0" * 40
        monkeypatch.setitem(wandb_run._SECONDS, "init_timeout", 10)
    run = Run(tmp_path / "run")
    notices = cli("train", "mle", *on_toy, *SHORT, "--wandb.mode=online", "--out", run.path).err
    assert f"for wandb sync {run.path}/wandb/offline-run-*" in notices
    assert ("there is no key" in notices, bool(requests)) == (trouble == "no key", trouble == "outage")
    (logged,) = offline_runs(run)
    assert_holds_the_metrics(logged, run)


@pytest.mark.system
def test_a_client_that_breaks_costs_one_warning_and_changes_nothing(cli, on_toy, tmp_path, monkeypatch):
    command = ["train", "mle", *on_toy, *SHORT, "--speaker.dropout=0.2", "--out"]
    cli(*command, tmp_path / "plain")
    monkeypatch.setattr("wandb.Run.log", lambda *_: 1 / 0)
    assert cli(*command, tmp_path / "broken", "--wandb.mode=offline").err.count("W&B failed") == 1
    assert_same_run(Run(tmp_path / "broken"), Run(tmp_path / "plain"))


@pytest.mark.system
def test_after_its_service_is_killed_the_next_training_logs_again(cli, on_toy, tmp_path):
    import wandb

    def kill():
        service = wandb.setup().assert_service()._proc._process
        service.kill()
        service.wait()

    command, run = ["train", "mle", *on_toy, *SHORT, "--wandb.mode=offline", "--out"], Run(tmp_path / "next")
    with at_step(1, kill):
        assert cli(*command, tmp_path / "first").err.count("W&B failed") == 1
    assert "W&B failed" not in cli(*command, run.path).err
    (logged,) = offline_runs(run)
    assert logged.exit_code == 0
    assert_holds_the_metrics(logged, run)


def test_a_picture_is_the_photo_with_a_red_box_around_the_referent(toy):
    referent = toy.split("val")[0]
    photo, picture = toy.annotations.photos[referent.image_id], Photos(toy).picture(referent)
    scale = picture.width / photo.width
    x, y, width, height = (scale * value for value in toy.annotations.regions[referent.object_id].box)
    middle = round(x + width / 2), round(y + height / 2)
    assert picture.getpixel((int(x) + 1, middle[1])) == picture.getpixel((middle[0], int(y) + 1)) == (255, 0, 0)
    with Image.open(toy.images / photo.file_name) as image:
        assert picture.getpixel(middle) == image.resize(picture.size).getpixel(middle)
