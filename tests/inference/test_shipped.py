"""The speaker and the listener that ship with refgen. The categories are given, so no detector is fetched."""

import json

import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from refgen.inference.defaults import default_listener, default_looks, default_speaker
from refgen.inference.looks import SIGLIP

OBJECTS = [("person", (20, 60, 150, 300)), ("person", (400, 50, 160, 310)), ("cup", (290, 300, 20, 25))]
BOXES = [word for name, box in OBJECTS for word in ("--box", *box, "--category", name)]


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (640, 400), "grey").save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_the_exports_are_small_and_give_credit():
    folders = [default_speaker(), default_listener()]
    assert sum(file.stat().st_size for folder in [*folders, default_looks()] for file in folder.iterdir()) < 25e6
    credits = (folders[0].parent / "credits.md").read_text()
    assert all((folder / "README.md").read_text().endswith(credits) for folder in folders)


def test_the_listener_finds_places_and_small_objects(cli, photo):
    texts = ["--text=guy on the left", "--text=right woman", "--text=bottom middle cup"]
    results = cli.json("locate", photo, *BOXES, *texts)["results"]
    assert [tuple(result["box"]) for result in results] == [box for _, box in OBJECTS]


@pytest.mark.system
def test_without_looks_the_speaker_tells_the_objects_apart_by_place(cli, photo):
    boxes = cli.json("describe", photo, *BOXES, "--no-looks")["boxes"]
    left, right, cup = (set(box["expressions"][0]["text"].split()) - {"on", "the"} for box in boxes)
    assert (left, right) == ({"left", "person"}, {"right", "person"})
    assert "cup" in cup
    assert not any(box["doubt"] for box in boxes)


@pytest.mark.system
@pytest.mark.parametrize("colour", ["red", "yellow"])
def test_the_speaker_sees_the_colour_of_a_bus(cli, tmp_path, colour):
    name, revision = SIGLIP.split("@")
    if not isinstance(try_to_load_from_cache(name, "model.safetensors", revision=revision), str):
        pytest.skip(f"{name} has not been downloaded")
    Image.new("RGB", (640, 400), colour).save(tmp_path / "bus.png")
    command = ["describe", tmp_path / "bus.png", "--box", 170, 50, 300, 300, "--category=bus"]
    (box,) = cli.json(*command)["boxes"]
    assert colour in box["expressions"][0]["text"].split()


@pytest.mark.system
def test_annotate_needs_no_model_to_be_named(cli, photo):
    rows = [{"image": photo.name, "bbox": box, "category": name} for name, box in OBJECTS]
    (photo.parent / "rows.json").write_text(json.dumps(rows))
    cli("annotate", photo.parent / "rows.json", "--images", photo.parent, "--out", photo.parent / "out")
    written = [json.loads(line) for line in (photo.parent / "out/expressions.jsonl").read_text().splitlines()]
    assert [row["kept"] for row in written] == [True] * 3
    assert "left" in written[0]["expression"]
