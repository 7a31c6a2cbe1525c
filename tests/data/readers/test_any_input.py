"""Whatever a reader is given, it returns something valid or raises our own error.

A reader that refused everything would meet that too. So each test also reads its file unspoiled, and requires that a
share of the spoiled files is read.
"""

import io
import json
import math
import pickle
import tracemalloc

import pytest
from hypothesis import strategies as st
from PIL import Image

from refgen.data.bad_rows import SKIP_ROWS, BadRows
from refgen.data.dataset import serialise
from refgen.data.photo_loader import ImageLoader
from refgen.data.readers.predictions import read_predictions
from refgen.data.readers.refer import read_refer
from refgen.data.readers.rows import read_rows
from refgen.data.records import Photo
from refgen.errors import RefgenError
from refgen.text import normalise
from support.formats import (
    BOXES,
    FORMATS,
    TEXTS,
    archive,
    hub_rows,
    json_lines,
    mdetr,
    minigpt4,
    parquet,
    plain_rows,
    save,
    table,
    world,
)
from support.junk import damaged, mistyped, share_read, with_junk

LEAST_SHARE_READ = 0.05
PREDICTED = {7: "left guy", 8: "dog"}
PREDICTION_ROWS = [{"ref_id": ref_id, "sent": text} for ref_id, text in PREDICTED.items()]


def first_is_quick(*values):
    """Keep the first case in `make test`, and leave the others to `make test-system`."""
    return [values[0], *(pytest.param(value, marks=pytest.mark.system) for value in values[1:])]


def assert_valid(annotations):
    json.loads(serialise(annotations), parse_constant=pytest.fail)
    assert len({referent.ref_id for referent in annotations.referents}) == len(annotations.referents) > 0
    for referent in annotations.referents:
        assert annotations.regions[referent.object_id].image_id == referent.image_id
        assert referent.references and all(text == normalise(text) != "" for text in referent.references)
    for region in annotations.regions.values():
        assert region.image_id in annotations.photos
        assert region.category_id in (None, *annotations.categories)
        assert all(map(math.isfinite, region.box)) and min(region.box[2:]) >= 0


def assert_is_the_world(annotations, photos):
    """Check that the annotations hold the two referents on each of the first `photos` of `world`."""
    described = [
        (annotations.photos[referent.image_id].file_name, list(region.box), list(referent.references))
        for referent in annotations.referents
        for region in [annotations.regions[referent.object_id]]
    ]
    expected = [
        (photo["file_name"], box, texts)
        for photo in world()[1]["images"][:photos]
        for box, texts in zip(BOXES, TEXTS, strict=False)
    ]
    assert sorted(described) == expected


def share_valid(path, read, contents, check):
    """Save each of `contents` at `path`. `read` must refuse it by name, or give a result that passes `check`."""

    def is_read(content):
        try:
            result = read(save(path, content))
        except RefgenError as error:
            assert path.name in str(error)
            return False
        check(result)
        return True

    return share_read(contents, is_read)


def fuzz_annotations(path, read, clean, spoiled, photos=3):
    """Require the right annotations from the `clean` file, and return the share of `spoiled` ones that are read."""
    assert_is_the_world(read(save(path, clean)), photos)
    return share_valid(path, read, spoiled, assert_valid)


def read_as_rows(path):
    return read_rows([path])


@pytest.mark.parametrize("layout", first_is_quick(plain_rows, hub_rows, mdetr, minigpt4))
def test_any_value_in_any_row(tmp_path, layout):
    def read(path):
        return read_rows([path], images=tmp_path)

    rows = layout(*world())
    assert fuzz_annotations(tmp_path / "val.json", read, rows, with_junk(rows) | mistyped(rows)) >= LEAST_SHARE_READ


@pytest.mark.parametrize("layout", first_is_quick(plain_rows, hub_rows, mdetr))
def test_any_value_in_any_row_that_may_be_left_out(tmp_path, layout):
    def read(path):
        return read_rows([path], bad=BadRows(True, SKIP_ROWS))

    rows = layout(*world())
    assert fuzz_annotations(tmp_path / "val.json", read, rows, with_junk(rows) | mistyped(rows)) >= LEAST_SHARE_READ


@pytest.mark.parametrize("skip", [False, True])
def test_any_value_in_a_ref(tmp_path, skip):
    def read(path):
        return read_refer(path, bad=BadRows(skip, SKIP_ROWS))

    refs, coco = world()
    spoiled = with_junk(refs).map(lambda text: archive(json.loads(text), coco))
    assert fuzz_annotations(tmp_path / "a.zip", read, archive(refs, coco), spoiled) >= LEAST_SHARE_READ


def test_any_value_in_an_instances_file(tmp_path):
    rows = save(tmp_path / "rows.val.json", plain_rows())

    def read(path):
        return read_rows([rows, path])

    _, coco = world(unreferred=True)
    assert fuzz_annotations(tmp_path / "val.json", read, coco, with_junk(coco) | mistyped(coco)) >= LEAST_SHARE_READ


@pytest.mark.parametrize("name", first_is_quick("csv", "archive", "hub", "mdetr", "json", "jsonl", "tsv"))
def test_any_damage_to_annotations(tmp_path, name):
    files = list(FORMATS[name](*world()).values())
    read = read_refer if name == "archive" else read_as_rows
    photos = 3 // len(files)  # A format with a file for each split has one photo in each.
    typos = mistyped(files[0])
    if name == "archive":  # A zip's checksum refuses any change, so make the typos before packing.
        refs, coco = world()
        typos = mistyped(coco).map(lambda text: archive(refs, coco, {"refcoco/instances.json": text}))
    assert fuzz_annotations(tmp_path / "val.bin", read, files[0], damaged(files[0]) | typos, photos) >= LEAST_SHARE_READ


@pytest.mark.parametrize("protocol", [0, 2])
def test_any_damage_to_a_pickle(tmp_path, protocol):
    refs, coco = world()

    def archive_with(pickled):
        return archive(refs, coco, {"refcoco/refs(unc).p": pickled})

    pickled = pickle.dumps(refs, protocol)
    spoiled = damaged(pickled).map(archive_with)
    assert fuzz_annotations(tmp_path / "a.zip", read_refer, archive_with(pickled), spoiled) >= LEAST_SHARE_READ


@pytest.mark.parametrize(
    "pickled",
    [
        pytest.param(pickle.EMPTY_LIST + pickle.LONG_BINPUT + (2**24).to_bytes(4, "little"), id="memo index"),
        pytest.param(pickle.BYTEARRAY8 + (2**28).to_bytes(8, "little"), id="length"),
    ],
)
def test_a_wrong_number_in_a_pickle_takes_no_memory(tmp_path, pickled):
    path = save(tmp_path / "a.zip", archive(*world(), {"refcoco/refs(unc).p": pickled}))
    tracemalloc.start()
    try:
        with pytest.raises(RefgenError, match="not a whole pickle"):
            read_refer(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**24


def assert_valid_predictions(predictions):
    assert {(type(key), type(text)) for key, text in predictions.expressions.items()} == {(int, str)}


def test_any_bytes_as_predictions(tmp_path):
    share_valid(tmp_path / "said", read_predictions, st.binary(max_size=40), assert_valid_predictions)


@pytest.mark.parametrize(
    ("clean", "spoil"),
    [
        pytest.param({"refgen": {"format": 1}, "predictions": PREDICTION_ROWS}, with_junk, id="json"),
        pytest.param({"7": "left guy", "8": ["dog"]}, with_junk, id="mapping"),
        pytest.param(table(PREDICTION_ROWS), damaged, id="csv"),
        pytest.param(json_lines(PREDICTION_ROWS), damaged, id="jsonl"),
        pytest.param(parquet(PREDICTION_ROWS), damaged, id="parquet"),
    ],
)
def test_any_predictions(tmp_path, clean, spoil):
    path = save(tmp_path / "said", clean)
    assert read_predictions(path).expressions == PREDICTED
    assert (
        share_valid(path, read_predictions, spoil(clean) | mistyped(clean), assert_valid_predictions)
        >= LEAST_SHARE_READ
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", first_is_quick("JPEG", "PNG", "TIFF", "WEBP"))
def test_any_damage_to_a_photo(tmp_path, kind):
    exif = Image.Exif()
    exif[274] = 3  # A viewer turns the photo upside down.
    file = io.BytesIO()
    Image.linear_gradient("L").resize((8, 6)).save(file, kind, exif=exif)

    def read(path):
        return ImageLoader().load(tmp_path, Photo(0, path.name, 8, 6, upright=True))

    def assert_valid_image(image):
        assert (image.mode, image.size) == ("RGB", (8, 6))

    path = save(tmp_path / "fuzzed", file.getvalue())
    grey = read(path).convert("L")
    assert grey.getpixel((0, 0)) > 200 > 50 > grey.getpixel((0, 5))
    assert (
        share_valid(path, read, damaged(file.getvalue()) | mistyped(file.getvalue()), assert_valid_image)
        >= LEAST_SHARE_READ
    )
