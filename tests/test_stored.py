"""What earlier releases stored still opens, scores the same, resumes and seeds.

`stored/format1` was written by commit ed9f206, from `support.archive_content(8)`. Never write it again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from refgen.runs.folder import Run
from support import QUIET, SMALL


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / "format1", tmp_path / "stored")


@pytest.mark.parametrize(("name", "decoding", "flags"), [("mle", "greedy", []), ("mrt", "beam2", ["--beam=2"])])
def test_a_run_says_and_scores_what_it_did(cli, stored, name, decoding, flags):
    run = Run(stored / name)
    files = run.predictions_file("val", decoding), run.scores_file("val", decoding)
    said, scores = (json.loads(file.read_text()) for file in files)
    del scores["signature"]  # it names the release
    assert cli.json("score", files[0], "--data", stored / "data", "--no-meteor")["cider"] == scores["cider"]
    cli("evaluate", run.path, "--data", stored / "data", "--no-meteor", *flags)
    assert json.loads(files[0].read_text()) == said
    now = json.loads(files[1].read_text())
    assert {key: now[key] for key in scores} == pytest.approx(scores)


@pytest.mark.parametrize(("name", "epochs"), [("mle", 3), ("mrt", 1)])
def test_a_run_resumes_where_it_was(cli, stored, name, epochs):
    run = Run(stored / name)
    rows, before = run.metrics(), torch.load(run.last)
    cli("train", run.config_file, "--data.path", stored / "data", "--trainer.max_epochs", epochs + 1, *QUIET)
    after = torch.load(run.last)
    assert run.metrics()[: len(rows)] == rows
    assert after["global_step"] == after["optimizer_states"][0]["state"][0]["step"] == 3 * (epochs + 1)
    assert after["state_dict"].keys() == before["state_dict"].keys()
    if name == "mrt":
        assert torch.equal(after["state_dict"]["drawn"], before["state_dict"]["drawn"])


def test_a_run_seeds_and_a_cache_serves_a_listener(cli, stored):
    flags = ["--data.path", stored / "data", "--trainer.max_epochs=1", *QUIET]
    cli("train", "scst", "--init_from", stored / "mle", "--out", stored / "scst", *flags)
    best = max(float(row.get("val/cider", 0)) for row in Run(stored / "mle").metrics())
    assert float(Run(stored / "scst").metrics()[0]["val/cider"]) == pytest.approx(best)
    cli("train", "listener", "--data.backbone=labels", "--data.min_count=1", "--out", stored / "ear", *SMALL, *flags)
    judged = cli.json(
        "evaluate", stored / "mle", "--data", stored / "data", "--listener", stored / "ear", "--no-meteor"
    )
    assert judged["chance_accuracy"] == pytest.approx(1 / 3)
