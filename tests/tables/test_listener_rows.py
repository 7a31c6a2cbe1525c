"""`refgen table --as-listeners`."""

import importlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import bootstrap

from refgen.data.dataset import write_dataset
from refgen.data.records import group_by
from support.workspace import move_in, rows_of, train

PLUGIN = """
from refgen.listeners import Listener

class Sides(Listener):
    made = 0

    def __init__(self):
        Sides.made += 1

    def score(self, texts, scene):
        return [[-box[0] if "left" in text else box[0] for box in scene.boxes] for text in texts]

class Deaf(Listener):
    def score(self, texts, scene):
        return [[0.0] * len(scene.boxes) for text in texts]
"""
SIDES = "row_listeners.Sides"
DEAF = "row_listeners.Deaf"


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    file = tmp_path_factory.mktemp("plugin") / "row_listeners.py"
    file.write_text(PLUGIN)
    return file


@pytest.fixture
def table(plugin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["table", "--as-listeners", "--plugins", plugin, "--out=t"]


def cells():
    return {(row["label"], row["split"]): row for row in rows_of("t.csv")}


def resolved_by_sides(annotations, referent):
    lefts = [region.box[0] for region in annotations.regions_by_image[referent.image_id]]
    own = annotations.regions[referent.object_id].box[0]
    chosen = [min(lefts) if "left" in text else max(lefts) for text in referent.references]
    return sum((own == left) / lefts.count(left) for left in chosen)


def resolved_by_chance(annotations, referent):
    return len(referent.references) / len(annotations.regions_by_image[referent.image_id])


def by_photo(referents, count):
    photos = group_by(referents, lambda referent: referent.image_id).values()
    return np.array([sum(map(count, photo)) for photo in photos])


def share(counts, totals):
    return counts.sum() / totals.sum()


def test_cells_and_differences_equal_a_count_by_hand_and_scipys_bootstrap(cli, toy, table):
    rows = [f"Sides={SIDES}", f"Deaf={DEAF}", "--baseline=Deaf"]
    printed = cli(*table, *rows, "--data", toy.path, "--split=val,testA", "--pooled").out

    for split in ("val", "testA", "val+testA"):
        referents = [referent for name in split.split("+") for referent in toy.split(name)]
        asked = by_photo(referents, lambda referent: len(referent.references))
        sides = by_photo(referents, lambda referent: resolved_by_sides(toy.annotations, referent))
        chance = by_photo(referents, lambda referent: resolved_by_chance(toy.annotations, referent))
        row = cells()["Sides", split]
        for counts, names in ((sides, "mean low high"), (sides - chance, "difference difference_low difference_high")):
            value, *bounds = (float(row[name]) for name in names.split())
            expected = bootstrap((counts, asked), share, paired=True, method="percentile", random_state=0)
            assert value == pytest.approx(share(counts, asked))
            assert bounds == pytest.approx(expected.confidence_interval, abs=0.005)
    assert "val+testA: Δ Accuracy" in printed
    assert "Trained on unknown photos: every row." in printed
    assert "CIDEr" not in printed


def test_sizes_part_the_referents_and_one_photo_gets_no_interval(cli, toy, table):
    first, *others = toy.split("val")
    regions = dict(toy.annotations.regions)
    photo = toy.annotations.photos[first.image_id]
    for referent in others:
        region = regions[referent.object_id]
        regions[region.id] = region._replace(box=(*region.box[:2], 2, 2))
    regions[first.object_id] = regions[first.object_id]._replace(box=(0, 0, photo.width / 2, photo.height / 2))
    annotations = replace(toy.annotations, regions=regions)
    write_dataset(Path("sized"), annotations, name="sized", toy=True, images=str(toy.images))

    cli(*table, SIDES, "--data=sized", "--by-size")

    assert [split for _, split in cells()] == ["val", "val, under 5%", "val, over 20%"]
    for group, referents in (("under 5%", others), ("over 20%", [first])):
        row = cells()[SIDES, f"val, {group}"]
        resolved = sum(resolved_by_sides(annotations, referent) for referent in referents)
        assert int(row["referents"]) == len(referents)
        assert float(row["mean"]) == pytest.approx(resolved / sum(len(each.references) for each in referents))
        assert bool(row["low"]) == (len(referents) > 1)


def test_sums_share_their_parts(cli, toy, table):
    rows = [SIDES, f"Sum, w=0.5={DEAF}+0.5*{SIDES}", "--data", toy.path]
    cli(*table, DEAF, "--data", toy.path)
    sides = importlib.import_module("row_listeners").Sides
    before = sides.made

    cli(*table, *rows)

    assert sides.made == before + 1
    assert cells()["Sum, w=0.5", "val"]["mean"] == cells()[SIDES, "val"]["mean"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--metrics=cider", "Leave out --metrics"),
        ("--score=mine.f", "Leave out --score"),
        (f"--listener={DEAF}", "Leave out --listener"),
        ("--decoding=beam3", "Leave out --decoding"),
        ("--protocol=extended", "Leave out --protocol"),
        ("--baseline=b", "is no row of: A"),
        ("--split=tesA", "testA"),
        (f"A={DEAF}", "Two rows have one name"),
        ("B=nowhere", "nowhere"),
        ("B=", "names no listener"),
    ],
)
def test_bad_requests(cli, toy, table, words, message):
    assert message in cli.refuses(*table, f"A={SIDES}", words, "--data", toy.path)
    assert not Path("t.md").exists()


def test_a_listener_that_is_no_run_needs_a_data_set(cli, table):
    assert "Add --data" in cli.refuses(*table, SIDES)


def test_speakers_have_no_sizes(cli):
    assert "--by-size is for --as-listeners" in cli.refuses("table", "runs/mle", "--by-size")


@pytest.mark.system
def test_a_run_gets_the_accuracy_of_evaluate_on_its_own_data(cli, table, tmp_path):
    move_in(tmp_path)
    cli("extract", "data/scenes", "--backbone=thumbnail", "--all-objects")
    cli(*train("listener", "lr=1"))

    cli(*table, "lr=1")

    assert float(cells()["lr=1", "val"]["mean"]) == pytest.approx(cli.json("evaluate", "lr=1")["human_accuracy"])
