"""`refgen annotate`."""

import json
import shutil
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

import refgen.inference.annotate
from refgen.data.annotated import MODEL_LABELLED
from refgen.data.dataset import Dataset
from refgen.data.photos import read_photo
from refgen.data.prepare import prepare
from refgen.data.records import group_by
from refgen.inference.annotation_folder import AnnotationFolder
from refgen.inference.annotator import Annotator
from refgen.inference.choosing import Candidate, choose
from refgen.inference.locate import Locator
from refgen.text import gist
from support import snapshot
from support.annotation import save_detector, train_on_coco_labels, write_labels

system = pytest.mark.system
LISTENER = "support.annotation.Painter"
FORMATS = ["--format=refcoco", "--format=odvg", "--format=parquet"]


def copy_scenes(toy, folder, count):
    """Copy toy scenes into `folder / "images"`, the second one turned on its side, and return their boxes."""
    (folder / "images").mkdir(parents=True)
    photos = {}
    for photo in list(toy.annotations.photos.values())[:count]:
        image = Image.open(toy.images / photo.file_name)
        exif = Image.Exif()
        if photo.id == 1:
            image = image.transpose(Image.Transpose.ROTATE_90)
            exif[0x0112] = 6
        image.save(folder / "images" / photo.file_name, exif=exif)
        regions = toy.annotations.regions_by_image[photo.id]
        objects = [(toy.annotations.categories[region.category_id], region.box) for region in regions]
        photos[photo.file_name] = (photo.size, objects)
    return photos


@pytest.fixture
def annotate(seed_run, tmp_path):
    def command(source, out="out", *flags):
        models = ["--speaker", seed_run.path, "--listener", LISTENER, "--plugins=support.annotation", "--beam=5"]
        return ["annotate", source, "--out", tmp_path / out, *models, *flags]

    return command


@pytest.fixture
def source(toy, tmp_path):
    return write_labels(tmp_path / "set", "coco", copy_scenes(toy, tmp_path / "set", 5))


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(refgen.inference.annotate, "_PHOTOS_PER_BATCH", 2)


def rows_in(folder):
    return [json.loads(line) for line in (folder / "expressions.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_shortest_resolved_wordings_are_kept_and_the_rest_is_flagged():
    texts = [["dog on the left", "red dog", "left dog", "small dog"], ["the small dog"], ["big dog"], ["dog"], []]
    probabilities = {
        "dog on the left": [0.9, 0.1, 0, 0, 0],
        "red dog": [0.9, 0.1, 0, 0, 0],
        "left dog": [0.7, 0.3, 0, 0, 0],
        "small dog": [0.8, 0.2, 0, 0, 0],
        "the small dog": [0.3, 0.7, 0, 0, 0],
        "big dog": [0.3, 0.2, 0.5, 0, 0],
        "dog": [0.5, 0, 0, 0.5, 0],
    }
    candidates = [[Candidate(text, is_guess=text == "red dog") for text in group] for group in texts]
    outcomes = choose(candidates, probabilities, 9, 0.6)
    assert [expression.text for expression in outcomes[0].expressions] == ["left dog", "small dog", "red dog"]
    assert [outcome.reason for outcome in outcomes] == [None, "same words", "uncertain", "ambiguous", "no good words"]


@given(st.data())
def test_no_two_boxes_keep_one_meaning(data):
    texts = ["left dog", "dog on left", "the dog on the left", "dog", "a dog", "right dog"]
    probabilities = {
        text: data.draw(st.lists(st.sampled_from([0, 0.4, 0.8]), min_size=3, max_size=3)) for text in texts
    }
    candidates = [list(map(Candidate, data.draw(st.lists(st.sampled_from(texts), unique=True)))) for _ in range(3)]
    meanings = []
    for box, outcome in enumerate(choose(candidates, probabilities, 2, 0.3)):
        for expression in () if outcome.reason else outcome.expressions:
            rivals = [value for other, value in enumerate(probabilities[expression.text]) if other != box]
            assert expression.probability > max(rivals)
            meanings.append(gist(expression.text))
    assert len(set(meanings)) == len(meanings)


def test_what_is_kept_is_what_the_listener_resolves(cli, annotate, source, tmp_path):
    counts = cli.json(*annotate(source, "out", "--count=2"))
    rows = rows_in(tmp_path / "out")
    kept = [row for row in rows if row["kept"]]
    assert (counts["boxes"], counts["kept"]) == (len(rows), len(kept))
    assert sum(group["kept"] for group in counts["sizes"].values()) == len(kept) > len(rows) / 2
    assert max(len(row["expressions"]) for row in kept) == 2
    assert {row["provenance"] for row in rows} == {MODEL_LABELLED}
    listener = Locator(LISTENER)
    for name, group in group_by(rows, lambda row: row["image"]).items():
        boxes = [row["box"] for row in group]
        categories = [row["category"] for row in group]
        for row in filter(kept.__contains__, group):
            (found,) = listener.locate([row["expression"]], read_photo(source.parent / name), boxes, categories)
            assert (found.box, found.probability) == (row["box"], pytest.approx(row["probability"], abs=1e-4))


def test_the_listener_may_pick_a_crowd(cli, annotate, tmp_path):
    Image.new("RGB", (120, 80)).save(tmp_path / "a.png")
    lines = ["image,x,y,w,h,category,iscrowd", "a.png,10,5,20,20,red circle,0", "a.png,10,30,40,45,red circle,1"]
    (tmp_path / "boxes.csv").write_text("\n".join(lines))
    cli(*annotate(tmp_path / "boxes.csv", "out", "--own-words"))
    found = [(row["reason"], row["probability"]) for row in rows_in(tmp_path / "out")]
    assert found == [("ambiguous", 0.5), ("crowd", None)]


@system
def test_the_same_boxes_give_the_same_output_in_any_format(cli, toy, annotate, tmp_path):
    outputs = []
    for kind in ("coco", "yolo", "voc", "rows"):
        photos = copy_scenes(toy, tmp_path / kind, 5)
        photos["00004.png"] = ((120, 80), [])
        source = write_labels(tmp_path / kind, kind, photos, newline="\r\n")
        cli(*annotate(source, f"from {kind}", "--images", tmp_path / kind / "images", *FORMATS))
        outputs.append(contents(tmp_path / f"from {kind}"))
        del outputs[-1][Path("annotate.json")]
    assert all(output == outputs[0] for output in outputs)
    expected = [list(box) for _, objects in photos.values() for _, box in objects]
    assert [row["box"] for row in rows_in(tmp_path / "from yolo")] == expected


@system
def test_each_format_loads_in_its_own_reader_and_stays_model_labelled(cli, annotate, source, tmp_path):
    import datasets

    coco = json.loads(source.read_text())
    coco["images"][0]["split"] = "testA"
    coco["annotations"][-1] |= {"iscrowd": 1}
    coco["annotations"][0] |= {"id": 700, "segmentation": [[1, 1, 9, 1, 9, 9]]}
    source.write_text(json.dumps(coco))
    out = tmp_path / "out"
    cli(*annotate(source, "out", "--count=2", *FORMATS))
    rows = rows_in(out)
    kept = {row["ann_id"]: [one["text"] for one in row["expressions"]] for row in rows if row["kept"]}
    assert rows[-1]["reason"] == "crowd"

    instances = COCO(out / "refcoco" / "instances.json")
    assert len(instances.anns) == len(rows)
    assert instances.annToMask(instances.anns[700]).sum() == instances.anns[700]["area"] > 0
    tables = datasets.load_dataset(str(out / "parquet"), cache_dir=str(tmp_path / "cache"))
    assert sorted(tables) == ["testA", "train"]
    assert {row["ann_id"]: row["expressions"] for table in tables.values() for row in table} == kept
    lines = [json.loads(line) for file in out.glob("odvg/*.jsonl") for line in file.read_text().splitlines()]
    assert len(lines) == sum(map(len, kept.values()))
    for line in lines:
        (region,) = line["grounding"]["regions"]
        x, y, width, height = instances.anns[line["ann_id"]]["bbox"]
        assert region["bbox"] == [x, y, x + width, y + height]
        assert line["grounding"]["caption"][slice(*region["tokens_positive"][0])] in kept[line["ann_id"]]

    for index, written in enumerate(["refcoco", "expressions.jsonl", "parquet", "."]):
        dataset = prepare([str(out / written)], tmp_path / f"data{index}", images=source.parent)
        annotations = dataset.annotations
        assert {referent.ref_id: list(referent.references) for referent in annotations.referents} == kept
        assert len(annotations.regions) == len(kept if written == "parquet" else rows)
        assert all(photo.upright for photo in annotations.photos.values())
        assert dataset.model_labelled == ("train", "testA")
        assert (700 in dataset.masks) == (700 in annotations.regions)


def test_only_the_splits_with_a_models_words_are_marked_after_a_join(cli, annotate, source, tmp_path):
    cli(*annotate(source, "out", "--format=refcoco"))
    cli("prepare", tmp_path / "out" / "refcoco", "--out", tmp_path / "generated")
    (tmp_path / "val.csv").write_text("image,bbox,expression,width,height\nother.png,1 2 3 4,left dog,64,48\n")
    cli("prepare", tmp_path / "generated", tmp_path / "val.csv", "--join", "--out", tmp_path / "joined")
    joined = Dataset.open(tmp_path / "joined")
    assert joined.label == "joined (model-labelled train)"
    assert [joined.has_model_references(joined.split(split)) for split in ("train", "val")] == [True, False]


@system
def test_a_report_never_takes_generated_expressions_for_peoples(cli, annotate, source, tmp_path):
    cli(*annotate(source, "out", "--format=refcoco"))
    dataset = prepare([str(tmp_path / "out" / "refcoco")], tmp_path / "data", images=source.parent)
    said = tmp_path / "said.json"
    said.write_text(json.dumps([{"ref_id": referent.ref_id, "sent": "circle"} for referent in dataset.split("train")]))
    lineup = [said, "--data", dataset.path, "--split=train"]
    cli("report", *lineup, "--no-meteor", "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "model-labelled references" in page
    assert "human references" not in page
    assert "people use" not in page
    assert "are model-labelled" in cli.refuses("study", "make", *lineup, "--out", tmp_path / "study.html")


@system
def test_shards_and_interruptions_change_nothing(cli, annotate, source, tmp_path, small_batches, monkeypatch):
    cli(*annotate(source, "whole", *FORMATS))
    assert "Shard 1/2 is done" in cli(*annotate(source, "shared", *FORMATS, "--shard=1/2")).err
    assert not (tmp_path / "shared" / "expressions.jsonl").exists()
    assert "Kept model-labelled" in cli(*annotate(source, "shared", *FORMATS, "--shard=0/2")).out
    assert contents(tmp_path / "shared") == contents(tmp_path / "whole")

    real = Annotator.annotate
    sizes = []

    def interrupted_once(self, images, boxes):
        sizes.append(len(images))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return real(self, images, boxes)

    monkeypatch.setattr(Annotator, "annotate", interrupted_once)
    assert cli.run(*annotate(source, "out", *FORMATS)).code == 130
    (tmp_path / "out" / "parts" / "0" / "0.json").write_text('{"photos"')
    assert "Resuming: 2 of 5" in cli(*annotate(source, "out", *FORMATS)).err
    assert sizes == [2, 2, 1, 2, 1]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@system
def test_a_kill_loses_no_finished_batch(cli, toy, annotate, tmp_path):
    source = write_labels(tmp_path / "set", "coco", copy_scenes(toy, tmp_path / "set", 96))
    script = "import sys; sys.path[:0] = sys.argv[1].split(':'); from refgen.cli.main import main; main(sys.argv[2:])"
    with subprocess.Popen([sys.executable, "-c", script, ":".join(sys.path), *map(str, annotate(source))]) as process:
        while process.poll() is None and not (tmp_path / "out" / "parts" / "0" / "1.json").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    done = len(list((tmp_path / "out").glob("parts/0/*.json")))
    assert f"Resuming: {16 * done} of 96" in cli(*annotate(source)).err
    cli(*annotate(source, "whole"))
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_each_photo_is_decoded_once_and_let_go_with_its_batch(cli, annotate, source, small_batches, monkeypatch):
    decoded = []

    def read(path):
        image = read_photo(path)
        decoded.append(weakref.ref(image))
        assert sum(earlier() is not None for earlier in decoded) <= 2
        return image

    monkeypatch.setattr(refgen.inference.annotate, "read_photo", read)
    cli(*annotate(source))
    assert len(decoded) == 5


@system
def test_a_finished_folder_gains_formats_keeps_reviews_and_refuses_other_work(cli, annotate, source, tmp_path):
    out = tmp_path / "out"
    cli(*annotate(source))
    AnnotationFolder(out).decide(1, "corrected", "my own words")
    cli(*annotate(source, "out", "--format=odvg"))
    assert "my own words" in (out / "odvg" / "train.jsonl").read_text()

    before = snapshot(out)
    assert "differs in: --count" in cli.refuses(*annotate(source, "out", "--count=2"))
    assert snapshot(out) == before
    shutil.copy(source.parent / "images" / "00002.png", source.parent / "images" / "00003.png")
    assert "differs in: photos" in cli.refuses(*annotate(source, "out", "--format=parquet"))
    assert snapshot(out) == before
    source.write_text(source.read_text().replace("circle", "ring"))
    assert "differs in: boxes" in cli.refuses(*annotate(source))
    assert rows_in(out)[0]["expression"] == "my own words"
    assert "is no output of refgen annotate" in cli.refuses(*annotate(source, "set"))


@system
def test_a_damaged_photo_is_refused_or_listed(cli, annotate, source, tmp_path):
    photo = source.parent / "images" / "00002.png"
    photo.write_bytes(photo.read_bytes()[:200])
    assert "refgen annotate --skip-bad-rows" in cli.refuses(*annotate(source))
    assert "left_out.txt lists them" in cli(*annotate(source, "out", "--skip-bad-rows")).err
    assert "00002.png is not a whole image" in (tmp_path / "out" / "left_out.txt").read_text()
    assert len({row["image"] for row in rows_in(tmp_path / "out")}) == 4


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--count=6", "widen --beam"),
        ("--min-probability=nan", "Give 0 to 1"),
        ("--shard=2/2", "no shard 2 of 2"),
        ("--field=bbox=b", "--field is for plain rows"),
        ("--format=csv", "invalid choice"),
    ],
)
def test_bad_options(cli, annotate, source, tmp_path, flag, message):
    assert message in cli.refuses(*annotate(source, "out", flag))
    assert not (tmp_path / "out").exists()


@system
def test_a_detector_finds_the_objects_of_bare_photos(cli, toy, annotate, tmp_path):
    copy_scenes(toy, tmp_path / "set", 2)
    save_detector(tmp_path / "detector")
    flags = ["--detector", tmp_path / "detector", "--min-confidence=0"]
    assert "Drop --detector none" in cli.refuses(*annotate(tmp_path / "set", "out", "--detector=none"))
    cli(*annotate(tmp_path / "set", "out", *flags))
    rows = rows_in(tmp_path / "out")
    assert [row["ann_id"] for row in rows] == list(range(1, len(rows) + 1))
    for name, group in group_by(rows, lambda row: row["image"]).items():
        described = cli.json("describe", annotate(None)[5], tmp_path / "set" / name, *flags)["boxes"]
        assert [(row["box"], row["category"]) for row in group] == [(row["box"], row["category"]) for row in described]


@system
def test_a_speaker_without_pixels_says_only_what_it_can_know(cli, tmp_path):
    speaker = train_on_coco_labels(tmp_path)
    Image.new("RGB", (120, 80)).save(tmp_path / "a.png")
    lines = ["image,x,y,w,h,category", "a.png,50,50,20,20,zebra", "a.png,40,5,20,20,", "a.png,5,5,0,9,cat"]
    lines += [f"a.png,{x},{y},20,20,{name}" for name, y in (("helmet", 10), ("person", 30)) for x in (10, 80)]
    (tmp_path / "boxes.csv").write_text("\n".join(lines))
    models = ["--speaker", speaker, "--listener", speaker, "--detector=none"]
    cli("annotate", tmp_path / "boxes.csv", "--out", tmp_path / "out", *models, "--min-probability=0.4")
    said = [row["expression"] if row["kept"] else row["reason"] for row in rows_in(tmp_path / "out")]
    assert said[:5] == ["zebra", "no category", "empty box", "left helmet", "right helmet"]
    assert not any("blue" in text or "guy" in text for text in said)
