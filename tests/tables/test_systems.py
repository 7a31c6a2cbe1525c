"""`refgen table`."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

from refgen.data.prepare import prepare
from refgen.data.readers.predictions import read_predictions
from refgen.data.records import Predictions
from refgen.data.writers.predictions import write_predictions
from refgen.metrics.significance import Resamples, difference_of_groups
from refgen.tables.systems.entries import read_entries
from support import needs_java
from support.protocols import refer_archive
from support.results import human, terse, write_said
from support.workspace import FAST, move_in, reproduce, rows_of, train

QUICK = ["--no-meteor", "--resamples=200"]


def cells(key, path="t.csv"):
    return {(row["label"], row["split"]): row for row in rows_of(path) if row["score"] == key}


def numbers(row, *names):
    return [float(row[name]) for name in names]


@pytest.fixture
def table(toy, tmp_path, monkeypatch):
    """Files for the start of two splits, and one for the start of testA alone."""
    monkeypatch.chdir(tmp_path)
    referents = toy.split("testA")[:40] + toy.split("testB")[:30]
    write_said(Path("terse.json"), referents, terse)
    write_said(Path("alpha=0.5@b.json"), referents, human)
    write_said(Path("last.json"), referents[:40], lambda referent: referent.references[-1])
    return ["table", "--data", toy.path, *QUICK, "--out=t"]


def test_cells_and_differences_are_those_of_compare(cli, toy, table):
    printed = cli(*table, "terse.json", "Ours=alpha=0.5@b.json", "last.json", "--baseline=terse", "--pooled").out
    compared = cli.json("compare", "terse.json", "alpha=0.5@b.json", "--data", toy.path, *QUICK)
    for key in ("cider", "vocabulary"):
        for split, differences in {**compared["splits"], "testA+testB": compared}.items():
            expected = [differences[key][name] for name in ("second", "difference", "low", "high")]
            row = cells(key)["Ours", split]
            assert numbers(row, "mean", "difference", "difference_low", "difference_high") == pytest.approx(expected)
    assert [split for label, split in cells("cider") if label == "last"] == ["testA"]
    assert printed in Path("t.md").read_text()
    assert r"\multicolumn{4}{c}{testA}" in Path("t.tex").read_text()


@pytest.mark.system
def test_scores_without_an_interval_are_those_of_score(cli, toy, table):
    cli(*table, "terse.json", "--metrics=CIDEr margin,novel,coverage", "--only-pooled")
    scores = cli.json("score", "terse.json", "--data", toy.path, "--no-meteor")
    for key in ("cider_margin", "novel", "coverage"):
        assert numbers(cells(key)["terse", "testA+testB"], "mean") == pytest.approx([scores[key]])


def test_a_note_keeps_labels_with_commas_apart(cli, table):
    groups = [f"{label}={file}" for label in ("Ours, small", "Ours, large") for file in ("terse.json", "last.json")]

    printed = cli(*table, *groups, "terse.json", "--split=testA", "--metrics=cider").out

    assert "The mean of 2 random seeds: Ours, small; Ours, large." in printed


def test_files_with_one_label_are_averaged(cli, table):
    both = ["Both=terse.json", "Both=last.json"]
    printed = cli(*table, *both, "terse.json", "last.json", "--split=testA", "--spread=sd", "--stack").out
    alone = [float(cells("cider")[label, "testA"]["mean"]) for label in ("terse", "last")]
    assert f"| testA | Both | {np.mean(alone):.3f} ± {np.std(alone, ddof=1):.3f} |" in printed
    assert numbers(cells("cider")["Both", "testA"], "low") == [0]


@pytest.mark.parametrize(
    ("decoders", "are_seeds"),
    [
        (("greedy", "beam3"), False),
        (("greedy-prompt0a1b2c", "greedy-prompt3d4e5f"), False),
        (("sample-seed0", "sample-t0.5-seed1"), False),
        (("sample-seed0", "sample-seed1"), True),
        (("beam3-reranked-0a1b2c", "beam3-reranked-3d4e5f"), True),
    ],
)
def test_files_of_different_decoders_are_no_random_seeds(cli, table, decoders, are_seeds):
    for decoder in decoders:
        said = Predictions(read_predictions(Path("last.json")).expressions, {"decoding": decoder})
        write_predictions(Path(f"ours.{decoder}.json"), said)
    command = [*table, "Ours=ours.*.json", "--metrics=asl"]
    if are_seeds:
        assert "The mean of 2 random seeds" in cli(*command).out
    else:
        assert "would average the decoders" in cli.refuses(*command)


@pytest.fixture
def two_seeds(tmp_path, monkeypatch):
    """A run of release 0.3, and a copy of it with another random seed."""
    monkeypatch.chdir(tmp_path)
    stored = Path(__file__).parents[1] / "stored/0.3"
    shutil.copytree(stored / "data/scenes", "scenes")
    for name in ("old", "new"):
        shutil.copytree(stored / "runs/mle", name)

    def change(**sections):
        config = yaml.safe_load(Path("old/config.yaml").read_text()) | {"seed": 1}
        for section, settings in sections.items():
            config[section] |= settings
        Path("new/config.yaml").write_text(yaml.safe_dump(config))

    change()
    return change


def count_rows():
    return len(read_entries(["old", "new"]))


def test_a_setting_that_an_older_run_lacks_counts_at_its_default(two_seeds):
    old = Path("old/config.yaml")
    old.write_text(old.read_text().replace("  beta2: 0.999\n", ""))
    two_seeds(optimizer={"beta2": 0.999})
    assert count_rows() == 1
    two_seeds(optimizer={"beta2": 0.9})
    assert count_rows() == 2


def test_runs_of_other_plugin_code_are_no_random_seeds(two_seeds):
    record = json.loads(Path("new/run.json").read_text())
    record["fingerprints"]["code"] = "edited"
    Path("new/run.json").write_text(json.dumps(record))
    assert count_rows() == 2


def test_files_of_different_experiments_are_no_random_seeds(cli, two_seeds):
    two_seeds(optimizer={"lr": 0.5})
    assert "optimizer.lr" in cli.refuses("table", "Ours=*/predictions/val.greedy.json", "--data=scenes", *QUICK)


def test_unpaired_groups_add_both_spreads_to_the_interval():
    resamples = Resamples(range(50), 100)
    first, second = [0.1, 0.3], [0.5, 0.6, 1.0]
    groups = [[resamples.mean([value] * 50) for value in group] for group in (first, second)]
    half_width = math.hypot(*(stats.t.ppf(0.975, len(group) - 1) * stats.sem(group) for group in (first, second)))
    assert difference_of_groups(*groups) == pytest.approx((0.5, 0.5 - half_width, 0.5 + half_width))


@needs_java
@pytest.mark.system
def test_protocols_get_columns_of_their_own(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("three", 3), ("ten", 10)):
        dataset = prepare([str(refer_archive(tmp_path / f"{name}.zip", count)[0])], Path(name))
    write_said(Path("said.json"), dataset.split("testA"), terse)
    command = ["table", "--data=three", "--data=ten", "--metrics=cider", *QUICK]
    header = cli(*command, "A=said.json@three", "A=said.json@ten").out.splitlines()[0]
    assert header == "| System | three testA: CIDEr | ten testA (extended): CIDEr |"
    assert "said.json@three" in cli.refuses(*command, "said.json")


@pytest.mark.parametrize("name", ["t.tex", "t.md", "t.csv"])
def test_only_its_own_unedited_files_are_replaced(cli, table, name):
    command = [*table, "last.json", "--metrics=asl"]
    cli(*command)
    cli(*command, "--out=t.tex", "--title=Again")
    edited = Path(name).read_text() + "My note\n"
    Path(name).write_text(edited)
    assert f"{name} exists" in cli.refuses(*command)
    assert Path(name).read_text() == edited


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("A=nowhere", "names no run"),
        ("last.json --metrics=cidr", "Did you mean cider?"),
        ("last.json --metrics=listener_accuracy", "--listener adds"),
        ("last.json --baseline=Last", "Did you mean last?"),
        ("last.json --split=testA,val", "None of these files has val"),
        ("last.json --label=a --label=b", "one --label for each"),
        ("last.json last=terse.json", "Two rows have one name"),
    ],
)
def test_bad_requests(cli, table, words, message):
    assert message in cli.refuses(*table, *words.split())
    assert not Path("t.md").exists()


@pytest.mark.system
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(cli, table):
    labels = [r"50% & \input{x}_#=terse.json", r"$\alpha$ [β]=last.json"]
    cli(*table, *labels, "--pooled", "--baseline", labels[1].partition("=")[0], "--title=A & B")
    preamble = Path("t.tex").read_text().splitlines()[1].removeprefix("% Needs ")
    Path("paper.tex").write_text(rf"\documentclass{{article}}{preamble}\begin{{document}}\input{{t}}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    assert "Overfull" not in Path("paper.log").read_text(errors="replace")


@pytest.mark.system
def test_seeds_and_a_listener_give_what_reproduce_gives(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(move_in(tmp_path))
    cli("extract", "data/scenes", "--backbone=thumbnail", "--all-objects")
    cli(*train("listener", "ear"))
    command = reproduce({"mle": {"train": "mle"}, "more": {"train": f"continued {FAST}", "from": "mle"}}, "--seeds=2")
    claim = "claims: [{says: It helps, score: listener_accuracy, higher: more, than: mle}]\n"
    Path("table.yaml").write_text(Path("table.yaml").read_text() + "splits: [val]\n" + claim)
    assert "Add --listener" in cli.refuses(*command)
    assert "nowhere" in cli.refuses(*command, "--listener=nowhere")
    assert not Path("tabled").exists()
    assert "n/a" not in cli(*command, "--listener=ear").out

    cli("table", "tabled/runs", "--listener=ear", "--baseline=mle", "--no-meteor", "--out=t")
    for key in ("cider", "listener_accuracy"):
        for (label, split), row in cells(key, "tabled/table.csv").items():
            assert numbers(cells(key)[label, split], "mean", "sd") == pytest.approx(numbers(row, "mean", "sd"))
    (verdict,) = rows_of("tabled/table.claims.csv")
    ours = numbers(cells("listener_accuracy")["more", "val"], "difference", "difference_low", "difference_high")
    assert ours == pytest.approx(numbers(verdict, "difference", "low", "high"))

    assert "optimizer.lr" in cli.refuses("table", "All=tabled/runs/seed0/*", "--no-meteor")
    run = "tabled/runs/seed0/mle"
    beam = cli.json("evaluate", run, "--beam=2", "--no-meteor")
    cli("table", run, f"{run}@beam2", "--no-meteor", "--out=t")
    assert numbers(cells("cider")["mle (beam2)", "val"], "mean") == pytest.approx([beam["cider"]])
    shutil.copytree(run, "copy")
    assert "same model twice" in cli.refuses("table", f"A={run}", "A=copy", "--no-meteor")
