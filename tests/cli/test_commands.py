import configparser
import json
import subprocess
import sys
from pathlib import Path

import pytest

from refgen.data.dataset import Dataset
from refgen.data.readers.predictions import read_predictions
from refgen.runs.folder import Run
from support import QUIET, ROOT, SMALL, snapshot
from support.workspace import move_in


def make(*arguments):
    command = ["make", "-s", f"PYTHON={sys.executable}", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def modules_imported_by(*arguments):
    """Run a command in a new Python, and return its exit status and the modules that it imported."""
    script = (
        "import atexit, sys; from refgen.cli.main import main; "
        "atexit.register(lambda: print('\\n', *sys.modules)); sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    modules = set(result.stdout.splitlines()[-1].split())
    assert "refgen.cli.main" in modules
    return result.returncode, modules


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        pytest.param("train --help", marks=pytest.mark.system),
        pytest.param("prepare toy --out prepared", marks=pytest.mark.system),
        pytest.param("runs runs", marks=pytest.mark.system),
        pytest.param("score said.json --data data/scenes --no-meteor", marks=pytest.mark.system),
    ],
)
def test_a_command_that_runs_no_model_imports_no_torch(tmp_path, monkeypatch, command):
    monkeypatch.chdir(move_in(tmp_path, whole=True))
    said = [{"ref_id": referent.ref_id, "sent": "red circle"} for referent in Dataset.open("data/scenes").split("val")]
    Path("said.json").write_text(json.dumps(said))
    status, modules = modules_imported_by(*command.split())
    assert status == 0
    assert "torch" not in modules


def test_the_command_line_imports_nothing_for_describe_that_it_does_not_use():
    status, modules = modules_imported_by("describe", "--help")
    folders = ("refgen.cli.commands.", "refgen.config.", "refgen.jobs", "refgen.training.")
    assert status == 0
    assert {name for name in modules if name.startswith(folders)} <= {
        "refgen.cli.commands.describe",
        "refgen.cli.commands.prepare",
        "refgen.config.flags",
        "refgen.training.signals",
    }


@pytest.mark.system
def test_garbage_is_collected_again_after_the_heavy_imports():
    script = "import gc; from refgen.cli.main import main; main(['train', 'mle', '--help']); print(gc.isenabled())"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--optimizer.lr 0.0005" in result.stdout
    assert result.stdout.split()[-1] == "True"


@pytest.mark.system
def test_a_command_that_has_loaded_triton_ends_without_a_list_of_leaks():
    pytest.importorskip("triton")
    script = "import torch._dynamo, triton.language; from refgen.cli.main import main; main(['describe', '--help'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stderr == ""


def test_train_without_a_recipe_says_so(cli):
    assert "a RECIPE is required. See refgen train --help." in cli.refuses("train", "--seed=1")


@pytest.mark.system
def test_make_train_mrt_names_colour_and_shape_of_held_out_objects(tmp_path):
    """The quick start, as it is."""
    root = tmp_path / "my work"
    shown = make("train-mrt", f"ROOT={root}", "SPLIT=testA")
    assert "toy scenes" in shown
    assert any(line.split() == ["mle", "mrt"] for line in shown.splitlines())
    dataset = Dataset.open(root / "data/toy")
    said = read_predictions(Run(root / "runs/toy/thumbnail/mrt").predictions_file("testA", "greedy")).expressions
    kinds, regions = dataset.annotations.categories, dataset.annotations.regions
    colours_and_shapes = set(" ".join(kinds.values()).split())
    right = [
        colours_and_shapes.intersection(said[r.ref_id].split()) == set(kinds[regions[r.object_id].category_id].split())
        for r in dataset.split("testA")
    ]
    print(f"{sum(right)} of {len(right)} right")
    assert sum(right) / len(right) >= 0.9


@pytest.mark.system
def test_the_pipeline_does_only_what_is_missing(cli, toy, tmp_path):
    command = [
        "pipeline",
        "mrt",
        "--data",
        toy.path,
        "--root",
        tmp_path,
        *SMALL,
        *QUIET,
        "--trainer.max_epochs",
        1,
    ]
    command += ["--trainer.limit_train_batches", 2, "--seed-args", "--optimizer.lr 0.01"]
    folder = tmp_path / "runs/toy/thumbnail"
    first, before = cli(*command).out, snapshot(folder)
    assert cli(*command).out == first
    cli(*command, "--strategy.alpha", 0.25)
    assert before.items() <= snapshot(folder).items()
    assert Run(folder / "mrt-2").config()["strategy"]["init_args"]["alpha"] == 0.25
    assert [Run(folder / name).config()["optimizer"]["lr"] for name in ("mle", "mrt")] == [0.01, 5e-5]
    cli(*command, "--seed", 1)
    assert sorted(path.name for path in folder.iterdir()) == ["mle", "mle-2", "mrt", "mrt-2", "mrt-3"]
    assert Run(folder / "mrt-3").config()["init_from"] == str(folder / "mle-2")
    cli("pipeline", "mle", *command[2:-2], "--optimizer.lr", 0.01, "--trainer.max_epochs", 2)
    assert before.items() <= snapshot(folder).items()  # a seed model is never trained on under its runs


@pytest.mark.system
def test_a_run_with_a_plugin_does_not_block_one_without(cli, toy, seed_run, tmp_path, monkeypatch):
    command = ["pipeline", "mrt", "--data", toy.path, "--root", tmp_path, "--init_from", seed_run.path, *QUIET]
    command += ["--trainer.max_steps", 1]
    cli(*command, "--plugins", ROOT / "docs/examples/brevity.py", "--strategy.reward", "cider+brevity.Brevity")
    monkeypatch.delitem(sys.modules, "brevity")
    assert "mrt-2" in cli(*command).out


def test_the_pipeline_checks_flags_before_it_works(cli, tmp_path):
    assert "strategy.alpha is 2" in cli.refuses("pipeline", "mrt", "--root", tmp_path, "--strategy.alpha", 2)
    assert "max_epochs is 0" in cli.refuses("pipeline", "mrt", "--root", tmp_path, "--trainer.max_epochs", 0)
    assert not list(tmp_path.iterdir())


def test_every_package_is_shipped():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = {".".join(file.parent.relative_to(ROOT / "src").parts) for file in ROOT.glob("src/**/__init__.py")}
    assert set(config["options"]["packages"].split()) == found | {"refgen.experiments"}
