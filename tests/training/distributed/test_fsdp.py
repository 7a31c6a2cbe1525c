"""The pretrained speaker in other processes: on two CPU ranks with its frozen weights sharded, and killed."""

import shutil
import signal

import pytest
import torch

from refgen.data.prepare import prepare
from refgen.features.extract import extract
from refgen.runs.folder import Run
from support import QUIET, cluster
from support.cluster import assert_same_run, finish, start
from support.vision_language import save_tiny
from support.workspace import STORED

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    model, dataset = save_tiny(folder / "tiny"), prepare(["toy"], folder / "toy")
    extract(dataset, model)
    flags = [f"--data.path={dataset.path}", f"--data.backbone={model}", "--speaker.kind=vlm", "--speaker.lora_rank=2"]
    short = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=4", "--trainer.limit_val_batches=3"]
    return ["train", "mrt", *flags, *short, "--data.batch_size=7", "--speaker.max_length=6", *QUIET]


def test_sharded_ranks_train_as_whole_ones_do(command, tmp_path):
    """The ranks sample answers of different lengths, and one has a validation batch fewer."""
    log = tmp_path / "log"
    for name in ("ddp", "fsdp"):
        flags = ["--trainer.devices=2", f"--trainer.strategy={name}", "--out", tmp_path / name]
        assert finish(start(cluster.refgen, *command, *flags, log=log)) == [0], log.read_text()
    whole, sharded = (cluster.weights(Run(tmp_path / name).last) for name in ("ddp", "fsdp"))
    assert any("lora_B" in name and value.abs().max() > 0 for name, value in sharded.items())
    torch.testing.assert_close(sharded, whole)


def test_sharded_ranks_train_from_a_seed_model_on_lightnings_nccl_branch(tmp_path, monkeypatch):
    """The seed model is validated before the first step, and under NCCL Lightning would do so in inference mode."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("0.3"), tmp_path, dirs_exist_ok=True))
    for file in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")]:
        file.write_text(file.read_text().replace("/elsewhere", str(tmp_path)))
    command = ["train", "mrt", "--init_from=runs/vlm", "--speaker.model=tiny", "--strategy.kl=0.1", "--out=run", *QUIET]
    command += ["--data.batch_size=4", "--trainer.max_steps=2", "--trainer.strategy=fsdp"]
    log = tmp_path / "log"

    statuses = cluster.on_two_ranks({"nccl": (command, {})}, tmp_path, log, cluster.as_rank_under_nccl)

    assert statuses == [0, 0], log.read_text()
    assert torch.load("nccl.0.pt")["status"] == 0, log.read_text()
    assert torch.load(Run(tmp_path / "run").last)["global_step"] == 2


def test_kills_change_nothing(command, tmp_path):
    log, broken = tmp_path / "log", [*command, "--checkpoints.minutes=0", "--out", tmp_path / "broken"]
    assert finish(start(cluster.refgen, *command, "--out", tmp_path / "whole", log=log)) == [0], log.read_text()
    for kill, step, moment in [(cluster.killed_after_calls, 1, 5000), (cluster.killed_while_saving, 2, "last.ckpt")]:
        assert finish(start(kill, broken, step, moment, log=log)) == [-signal.SIGKILL], log.read_text()
    assert finish(start(cluster.refgen, *broken, log=log)) == [0], log.read_text()
    assert log.read_text().count("Resuming") == 2
    assert_same_run(Run(tmp_path / "broken"), Run(tmp_path / "whole"))


def test_a_speaker_with_nothing_frozen_is_refused(cli, on_toy, tmp_path):
    assert "has none" in cli.refuses("train", "mle", *on_toy, "--trainer.strategy=fsdp", "--out", tmp_path)
