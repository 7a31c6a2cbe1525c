"""Several splits at once, in evaluate, score and compare."""

import csv
import shutil
import sys
import types

import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

from refgen.data.pooling import origin_on, pool
from refgen.data.records import Predictions
from refgen.runs.folder import Run
from support.results import human, terse, write_said

SIZES = {"val": 60, "testA": 20, "testB": 35}


@pytest.fixture
def chosen(toy):
    return {split: toy.split(split)[:size] for split, size in SIZES.items()}


@pytest.fixture
def files(chosen, tmp_path):
    referents = [referent for part in chosen.values() for referent in part]
    return [write_said(tmp_path / f"{say.__name__}.json", referents, say) for say in (terse, human)]


@pytest.fixture
def letters(monkeypatch):
    module = types.ModuleType("counting")
    module.letters = lambda texts, examples: [len(text) for text in texts]
    monkeypatch.setitem(sys.modules, "counting", module)
    return "--score=counting.letters"


def weighted(scores, key):
    parts = scores["splits"].values()
    return np.average([part[key] for part in parts], weights=[part["referents"] for part in parts])


def test_pooled_cider_is_the_mean_under_each_splits_own_weights(cli, toy, chosen, files):
    each = []
    for split in ("val", "testB"):
        references = {referent.ref_id: list(referent.references) for referent in chosen[split]}
        said = {referent.ref_id: [terse(referent)] for referent in chosen[split]}
        each += Cider().compute_score(references, said)[1].tolist()
    scores = cli.json("score", files[0], "--data", toy.path, "--no-meteor", "--split", "testB, val")
    assert list(scores["splits"]) == ["val", "testB"]
    assert "split:val+testB" in scores["signature"]
    assert scores["cider"] == pytest.approx(np.mean(each), abs=1e-12)
    assert scores["cider_low"] < scores["cider"] < scores["cider_high"]


def test_compare_gives_each_split_as_it_would_be_alone_and_pools_as_score_does(cli, toy, files):
    flags = ["--data", toy.path, "--no-meteor"]
    together = cli.json("compare", *files, *flags, "--resamples=200", "--split=val,testA")
    assert together["splits"]["testA"] == cli.json("compare", *files, *flags, "--resamples=200", "--split=testA")
    pooled = cli.json("score", files[0], *flags, "--split=val,testA")
    for key in ("cider", "bleu_1", "vocabulary"):
        assert together[key]["first"] == pytest.approx(pooled[key])


def test_a_split_that_is_unknown_or_missing_is_refused(cli, toy, files, chosen, tmp_path):
    flags = ["--data", toy.path, "--no-meteor"]
    assert "Did you mean testB?" in cli.refuses("score", files[0], *flags, "--split=val,testb")
    only_val = write_said(tmp_path / "val.json", chosen["val"], human)
    assert "no referent of testA" in cli.refuses("compare", files[0], only_val, *flags, "--split=val,testA")


def test_a_pooled_origin_narrows_to_that_of_each_split():
    origins = {
        "testA": {"decoding": "greedy", "photos": "aa", "trained_photos": "2"},
        "val": {"decoding": "greedy", "photos": "vv"},
        "testB": {"decoding": "greedy", "photos": "bb", "trained_photos": "3"},
    }
    pooled = pool({split: Predictions({}, origin) for split, origin in origins.items()}).origin
    assert (pooled["photos"], pooled["trained_photos"]) == ("vv,aa,bb", "5")
    assert {split: origin_on(pooled, [split]) for split in origins} == origins


@pytest.mark.system
def test_evaluate_pools_a_listener_and_a_function(cli, toy, on_toy, seed_run, tmp_path, letters):
    run = Run(shutil.copytree(seed_run.path, tmp_path / "mle"))
    judge = tmp_path / "judge"
    cli("train", "listener", *on_toy, "--out", judge, "--trainer.max_steps=10")
    flags = ["--no-meteor", "--listener", judge, letters, "--split=val,testA,testB"]
    scores = cli.json("evaluate", run.path, *flags, "--per-item", tmp_path / "items.csv")
    assert scores["splits"]["testA"] == cli.json("evaluate", run.path, *flags[:-1], "--split=testA")
    assert "judged on photos" not in scores["signature"]
    rows = list(csv.DictReader((tmp_path / "items.csv").read_text(encoding="utf-8-sig").splitlines()))
    compared = cli.json("compare", run.path, run.path, *flags, "--resamples=200")
    for key, column in [("cider", "cider"), ("listener_accuracy", "listener_hit"), ("letters", "letters")]:
        assert scores[key] == pytest.approx(weighted(scores, key))
        assert scores[key] == pytest.approx(np.mean([float(row[column]) for row in rows]))
        assert scores[key] == pytest.approx(compared[key]["first"])
    alone = cli.json("evaluate", judge, "--split=val,testA,testB")
    assert alone["human_accuracy"] == pytest.approx(scores["human_accuracy"])


@pytest.mark.system
def test_an_exports_pooled_file_scores_as_evaluate_did(cli, toy, seed_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("export", shutil.copytree(seed_run.path, "mle"), "--out", "speaker")
    flags = ["--data", toy.path, "--no-meteor", "--split=testA,testB"]
    scores = cli.json("evaluate", "speaker", *flags, "--out=both.json")
    assert scores == cli.json("score", "both.json", *flags)
    assert scores["splits"]["testB"] == cli.json("score", "both.json", *flags[:-1], "--split=testB")
    assert cli.json("compare", "both.json", "mle", *flags, "--resamples=200")["cider"]["difference"] == 0


@pytest.mark.system
def test_an_exported_listener_is_pooled_as_its_run_is_and_takes_no_out(cli, toy, on_toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("train", "listener", *on_toy, "--out=judge", "--trainer.max_steps=10")
    cli("export", "judge", "--out=exported")
    of_run = cli.json("evaluate", "judge", "--split=testA,testB")
    command = ["evaluate", "exported", "--data", toy.path]
    assert cli.json(*command, "--split=testA,testB")["human_accuracy"] == of_run["human_accuracy"]
    for split in ("testA", "testA,testB"):
        assert "Leave out --out" in cli.refuses(*command, "--split", split, "--out=said.json")


def test_splits_that_were_decoded_differently_are_signed_with_both_decoders():
    first = Predictions({1: "left"}, {"decoding": "greedy", "backbone": "labels"})
    second = Predictions({2: "right"}, {"decoding": "beam3", "backbone": "labels", "trained_on": "other"})
    origin = pool({"testB": second, "testA": first}).origin
    assert origin == {"decoding": "greedy+beam3", "backbone": "labels", "trained_on": "other"}
