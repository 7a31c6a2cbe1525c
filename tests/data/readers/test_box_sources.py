"""What `refgen annotate` reads: COCO, YOLO, Pascal VOC, plain rows and folders of photos."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from refgen.data.bad_rows import BadRows
from refgen.data.photos import read_photo
from refgen.data.readers.box_sources import BoxReader
from refgen.data.run_lengths import run_lengths
from refgen.errors import RefgenError
from support.annotation import write_labels

DOG = ("dog", (4, 6, 20, 10))
PHOTOS = {"a.png": ((64, 48), [DOG, ("cat", (30, 6, 12, 30))]), "b.png": ((64, 48), [DOG])}


def save_photos(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 48)).save(folder / name)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(source, skip=False, **options):
    return BoxReader(BadRows(skip, "--skip-bad-rows", "annotate"), **options).read(source).photos


def pixels_of(mask, size):
    if isinstance(mask, list):
        return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(mask, *size[::-1])))
    is_compressed = isinstance(mask["counts"], str)
    return coco_mask.decode(mask if is_compressed else coco_mask.frPyObjects(mask, *mask["size"]))


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize("scale", [1, 2])
def test_boxes_and_masks_on_stored_pixels_land_on_the_same_pixels_upright(tmp_path, tag, scale):
    stored = np.zeros((48, 64), np.uint8)
    stored[6:16, 4:24] = 1
    exif = Image.Exif()
    exif[0x0112] = tag
    Image.fromarray(255 * stored).resize((64 * scale, 48 * scale), 0).save(tmp_path / "a.png", exif=exif)
    counts = [len(run) for run in np.split(stored.T.ravel(), np.flatnonzero(np.diff(stored.T.ravel())) + 1)]
    masks = [[[4, 6, 24, 6, 24, 16, 4, 16]], run_lengths(stored), {"size": [48, 64], "counts": counts}]
    annotations = [{"id": key, "image_id": 9, "bbox": DOG[1], "segmentation": mask} for key, mask in enumerate(masks)]
    images = [{"id": 9, "file_name": "a.png", "width": 64, "height": 48}]
    write(tmp_path, {"coco.json": json.dumps({"images": images, "annotations": annotations, "categories": []})})

    (boxed,) = read(tmp_path / "coco.json", orientation="stored")
    upright = read_photo(tmp_path / "a.png")
    left, top, right, bottom = upright.getbbox()
    assert boxed.photo.size == upright.size
    for box in boxed.boxes:
        assert box.box == (left, top, right - left, bottom - top)
        assert np.array_equal(pixels_of(box.mask, upright.size), np.asarray(upright)[..., 0] > 0)


@pytest.mark.system
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("{kind}/{split}/a", "train: images/train\nval: images/valid\nnames: [cat, dog]"),
        ("{split}/{kind}/a", "train: ../train/images\nval: ../valid/images\nnames: {0: cat, 1: dog}"),
        ("{split}/a", None),
    ],
)
def test_yolos_layouts_give_splits_names_and_masks(tmp_path, layout, settings):
    lines = {"train": "1 0.5 0.5 0.5 0.25 0.93\n\n", "valid": "0 0.25 0.25 0.75 0.25 0.75 0.75\n"}
    for split, line in lines.items():
        save_photos(tmp_path, layout.format(kind="images", split=split) + ".JPG")
        write(tmp_path, {layout.format(kind="labels", split=split) + ".txt": line})
    write(tmp_path, {"data.yaml": settings} if settings else {"train/classes.txt": "cat\ndog\n"})
    write(tmp_path, {"README.txt": "A data set."})
    train, val = read(tmp_path)
    assert [(one.split, one.boxes[0].category, one.boxes[0].category_id) for one in (train, val)] == [
        ("train", "dog", 1),
        ("val", "cat", 0),
    ]
    assert (train.boxes[0].box, train.boxes[0].mask, val.boxes[0].box) == ((16, 18, 32, 12), None, (16, 12, 32, 24))
    assert pixels_of(val.boxes[0].mask, (64, 48)).sum() == pytest.approx(32 * 24 / 2, rel=0.15)
    assert [one.split for one in read(tmp_path, splits=["val"])] == ["val"]


@pytest.mark.system
def test_vocs_lists_give_the_splits(tmp_path):
    save_photos(tmp_path / "JPEGImages", *PHOTOS)
    save_photos(tmp_path / "SegmentationClass", *PHOTOS)
    write_labels(tmp_path, "voc", PHOTOS)
    write(tmp_path / "ImageSets/Main", {"train.txt": "a\r\n", "val.txt": "b\r\n", "trainval.txt": "a\nb\n"})
    found = [(one.photo.file_name, one.split) for one in read(tmp_path)]
    assert found == [("JPEGImages/a.png", "train"), ("JPEGImages/b.png", "val")]


@pytest.mark.system
@pytest.mark.parametrize(
    ("kind", "file", "text", "message"),
    [
        ("yolo", "labels/b.txt", "1 0.5 0.5 0.2", r"b\.txt, object 1 is no YOLO label"),
        ("yolo", "labels/b.txt", "1 0,5 0,5 0,2 0,2", r"b\.txt, object 1 is no YOLO label"),
        ("yolo", "labels/b.txt", "7 0.5 0.5 0.2 0.2", "the class 7, which has no name"),
        ("yolo", "labels/b.txt", "1 30 20 10 10", "shares of the photo's sides"),
        ("yolo", "labels/c.txt", "1 0.5 0.5 0.2 0.2", r"no photo for .*c\.txt"),
        ("voc", "Annotations/b.xml", "<annotation><object>", r"b\.xml is not valid XML"),
        ("voc", "Annotations/b.xml", "<annotation><object><name>a</name></object></annotation>", "Missing bndbox"),
        ("coco", "images/b.png", "no photo", r"b\.png is not a whole image"),
    ],
)
def test_a_bad_file_is_named_or_left_out(tmp_path, kind, file, text, message):
    save_photos(tmp_path / "images", *PHOTOS)
    source = write_labels(tmp_path, kind, PHOTOS)
    write(tmp_path, {file: text})
    with pytest.raises(RefgenError, match=f"{message}.*--skip-bad-rows"):
        read(source)
    assert read(source, skip=True)[0].photo.file_name == "images/a.png"


@pytest.mark.system
def test_yolo_with_only_empty_labels_is_not_taken_for_bare_photos(tmp_path):
    save_photos(tmp_path, "a.png")
    write(tmp_path, {"a.txt": "", "classes.txt": "dog"})
    with pytest.raises(RefgenError, match="holds no boxes"):
        read(tmp_path)


@pytest.mark.system
def test_an_empty_line_shifts_no_class_of_yolos(tmp_path):
    save_photos(tmp_path, "a.png")
    write(tmp_path, {"a.txt": "1 0.5 0.5 0.2 0.2", "classes.txt": "cat\r\ndog\r\n\r\n"})
    assert read(tmp_path)[0].boxes[0].category == "dog"
    write(tmp_path, {"classes.txt": "cat\n\ndog\nbird"})
    with pytest.raises(RefgenError, match=r"classes\.txt, line 2 is empty"):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["coco", "rows"])
def test_beside_boxes_in_fractions_masks_in_pixels_are_kept_and_others_counted(tmp_path, caplog, kind):
    save_photos(tmp_path, "a.png")
    outline = [[16, 12, 48, 12, 48, 36]]
    rows = [
        {"id": 1, "bbox": [0.25, 0.25, 0.5, 0.5], "segmentation": outline},
        {"id": 2, "bbox": [0.5, 0.5, 0.25, 0.25], "segmentation": [[0.5, 0.5, 0.75, 0.5, 0.75, 0.75]]},
    ]
    content = [row | {"image": "a.png"} for row in rows]
    if kind == "coco":
        images = [{"id": 9, "file_name": "a.png", "width": 64, "height": 48}]
        content = {"images": images, "annotations": [row | {"image_id": 9} for row in rows], "categories": []}
    write(tmp_path, {"boxes.json": json.dumps(content)})
    (boxed,) = read(tmp_path / "boxes.json", box_format="xywh-fractions")
    assert [box.mask for box in boxed.boxes] == [outline, None]
    assert "(1 in all)" in caplog.text


@pytest.mark.parametrize("mask", [[[10, 10, 1e9, 10, 100, 100]], {"size": [48, 64], "counts": [5, -3, 10]}])
def test_a_mask_that_no_photo_could_have_is_counted(tmp_path, caplog, mask):
    save_photos(tmp_path, "a.png")
    write(tmp_path, {"boxes.json": json.dumps([{"image": "a.png", "bbox": DOG[1], "segmentation": mask}])})
    assert read(tmp_path / "boxes.json")[0].boxes[0].mask is None
    assert "(1 in all)" in caplog.text


def test_coco_files_whose_ids_collide_keep_them_beside_new_ones(tmp_path):
    for split in ("train", "valid"):
        save_photos(tmp_path / split, *PHOTOS)
        write_labels(tmp_path / split, "coco", PHOTOS)
    photos = read(tmp_path)
    assert [(one.photo.id, one.photo.file_name, one.split) for one in photos[1:3]] == [
        (2, "train/b.png", "train"),
        (3, "valid/a.png", "val"),
    ]
    assert [(box.ann_id, box.ids) for box in photos[3].boxes] == [(None, {"image_id": 2, "ann_id": 3})]


def test_rows_pass_their_fields_on(tmp_path):
    save_photos(tmp_path, "a.png")
    row = {"image": "a", "bbox": DOG[1], "id": "x-1", "ann_id": 5, "image_id": 8, "split": "Valid", "label": "Dog"}
    write(tmp_path, {"rows.json": json.dumps([row | {"segmentation": [[1, 2, 3, 4, 5, 9]]}, row])})
    (boxed,) = read(tmp_path / "rows.json")
    (box,) = boxed.boxes
    assert (boxed.photo.id, box.ann_id, box.ids["id"], box.split, box.category) == (8, 5, "x-1", "val", "dog")
    assert box.mask == [[1, 2, 3, 4, 5, 9]]


def test_a_folder_of_photos_is_listed_once_and_labels_are_never_overlooked(tmp_path):
    save_photos(tmp_path, "b.JPG", "val/a.png", ".hidden/c.png", "._b.JPG", "out/d.png")
    write(tmp_path, {"b.txt": "A caption.", "out/annotate.json": "{}"})
    (tmp_path / "val" / "loop").symlink_to(tmp_path)
    assert [(one.photo.file_name, one.split, one.boxes) for one in read(tmp_path)] == [
        ("b.JPG", None, None),
        ("val/a.png", "val", None),
    ]
    with pytest.raises(RefgenError, match="has no split 'test'"):
        read(tmp_path, splits=["test"])
    write(tmp_path, {"b.txt": "0 0.5 0.5 0.2 0.2", "b.xml": "<annotation/>"})
    with pytest.raises(RefgenError, match="holds Pascal VOC and YOLO labels"):
        read(tmp_path)


LINE = "0 0.5 0.5 0.5 0.25"


def names_and_splits(source, **options):
    return [(one.photo.file_name, one.split) for one in read(source, **options)]


def write_coco(file, *names):
    images = [{"id": key, "file_name": name, "width": 64, "height": 48} for key, name in enumerate(names)]
    annotations = [{"id": key, "image_id": key, "bbox": DOG[1]} for key in range(len(names))]
    write(file.parent, {file.name: json.dumps({"images": images, "annotations": annotations, "categories": []})})
    return file


@pytest.mark.system
@pytest.mark.parametrize("start", ["./images/", "/content/pets/images/", "data/images/", "C:\\pets\\images\\"])
@pytest.mark.parametrize(
    "settings", [{"data.yaml": "train: train.txt\nval: valid.txt\nnames: [dog]"}, {"obj.names": "dog"}]
)
def test_yolos_lists_of_photos_give_the_splits_wherever_they_were_written(tmp_path, start, settings):
    save_photos(tmp_path / "images", *PHOTOS)
    write(tmp_path, {"labels/a.txt": LINE, "labels/b.txt": LINE, **settings})
    write(tmp_path, {"train.txt": f"{start}a.png", "valid.txt": f"{start}b.png"})
    assert names_and_splits(tmp_path) == [("images/a.png", "train"), ("images/b.png", "val")]
    assert names_and_splits(tmp_path, images=tmp_path / "images") == [("a.png", "train"), ("b.png", "val")]


@pytest.mark.system
def test_a_data_yaml_never_names_the_classes_of_the_set_beside_it(tmp_path, caplog):
    for name in ("pets/{}/day1/a", "pets/{}/day2/b", "cars/{}/day1/c"):
        save_photos(tmp_path, name.format("images") + ".png")
        write(tmp_path, {name.format("labels") + ".txt": LINE})
    write(tmp_path, {"configs/pets.yaml": "path: ../pets\ntrain: images/day1\nval: images/day2\nnames: [dog]"})
    assert names_and_splits(tmp_path / "configs/pets.yaml") == [
        ("images/day1/a.png", "train"),
        ("images/day2/b.png", "val"),
    ]
    write(tmp_path, {"pets.yaml": "train: pets/images/day1\nval: pets/images/day2\nnames: [dog]"})
    assert [split for _, split in names_and_splits(tmp_path / "pets.yaml")] == ["train", "val"]
    assert "c.png, are in none of the splits" in caplog.text


@pytest.mark.system
def test_a_label_never_goes_to_the_namesake_of_its_missing_photo(tmp_path):
    save_photos(tmp_path / "images", "door/1.png", "yard/2.png")
    write(tmp_path, {"labels/door/1.txt": LINE, "labels/door/2.txt": LINE, "_darknet.labels": "dog"})
    with pytest.raises(RefgenError, match=r"no photo for .*door/2\.txt"):
        read(tmp_path)


def test_cocos_photos_are_told_from_their_namesakes(tmp_path):
    save_photos(
        tmp_path / "images", "door/1.png", "yard/1.png", "yard/2.png", "train/3.png", "val/3.png", "train/4.png"
    )
    found = names_and_splits(write_coco(tmp_path / "all.json", "door/1.png", "D:\\yard\\1.png", "val/3.png"))
    assert found == [("images/door/1.png", None), ("images/val/3.png", "val"), ("images/yard/1.png", None)]
    assert names_and_splits(write_coco(tmp_path / "val2017_small.json", "3.png")) == [("images/val/3.png", "val")]
    for file, name in (("all.json", "door/2.png"), ("val.json", "4.png")):
        with pytest.raises(RefgenError, match=f"has no {name}"):
            read(write_coco(tmp_path / file, name))


@pytest.mark.system
def test_a_splits_name_counts_in_any_usual_spelling_and_as_the_source_itself(tmp_path):
    save_photos(tmp_path / "valid" / "images", *PHOTOS)
    assert {one.split for one in read(tmp_path / "valid")} == {"val"}
    write_labels(tmp_path / "valid", "voc", PHOTOS)
    write(tmp_path / "valid/ImageSets/Main", {"Test.txt": "b"})
    assert [one.split for one in read(tmp_path / "valid")] == ["val", "test"]


@pytest.mark.system
def test_one_folder_of_a_roboflow_export_keeps_its_split(tmp_path):
    save_photos(tmp_path / "valid", "images/a.png")
    settings = "train: ../train/images\nval: ../valid/images\nnames: [dog]"
    write(tmp_path / "valid", {"labels/a.txt": LINE, "data.yaml": settings})
    assert names_and_splits(tmp_path / "valid") == [("images/a.png", "val")]
