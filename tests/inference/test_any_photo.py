"""`refgen describe` without boxes, without categories, and with categories that the speaker never saw."""

import shutil

import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert, box_iou

from refgen.data.readers.coco import CATEGORIES
from refgen.inference.describe import Request
from refgen.inference.detector import Detection, Detector
from refgen.inference.doubts import doubts
from refgen.inference.place_words import by_place, is_misnamed
from refgen.inference.stand_ins import StandIns
from support.annotation import DETECTED, save_detector, train_on_coco_labels

COCO = tuple(CATEGORIES.values())
PAIR = ["--box", 10, 20, 20, 20, "--box", 80, 20, 20, 20]


@pytest.fixture(scope="module")
def photo(toy):
    return toy.images / "00000.png"


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return train_on_coco_labels(tmp_path_factory.mktemp("labels"))


@pytest.mark.parametrize(
    ("text", "reworded"),
    [
        ("guy on left", "hard hat on left"),
        ("the left teddy bear", "left hard hat"),
        ("top left", "top left hard hat"),
        ("the second from right", "hard hat second from right"),
        ("2nd zebra from the left", "2nd hard hat from the left"),
        ("zebra closest to us", "hard hat closest to us"),
        ("left hard hat", "left hard hat"),
        ("zebra", "hard hat"),
        ("man in blue", None),
        ("back of chair", None),
        ("table top", None),
        ("left to the zebra", None),
        ("man on left horse", None),
        ("second zebra", None),
        ("left zebra on the", None),
        ("", None),
    ],
)
def test_rewording_keeps_only_places(text, reworded):
    assert by_place(text, "hard hat") == reworded


def test_stand_ins_are_categories_that_the_photo_lacks():
    stand_ins = StandIns(COCO, ["Helmet", "zebra", "table", "DiningTable", "dining table", "helmet"])
    assert stand_ins.categories == ["giraffe", "zebra", "elephant", "dining table", "dining table", "giraffe"]
    assert stand_ins.is_unknown == [True, False, True, False, False, True]
    assert stand_ins.translate("helmet on dining table by table") == "giraffe on dining table by elephant"
    assert stand_ins.translate("left of the helmets by a helmeted one") == "left of the giraffes by a helmeted one"
    assert StandIns(["dog", "cat"], ["helmet"]).categories == ["helmet"]


def test_a_wrong_noun_and_the_same_words_are_doubted():
    assert not any(is_misnamed(*pair) for pair in [("left guy", "person"), ("red shirt", "person"), ("cat", None)])
    texts = ["left zebra", "the zebra on the left", "left bowl", "right sheep", "white helmet"]
    request = Request(Image.new("RGB", (9, 9)), [(0, 0, 1, 1)] * 5, ["zebra", "zebra", "helmet", "cow", "helmet"])
    assert doubts(request, texts) == [
        "cannot tell it from box 2",
        "cannot tell it from box 1",
        "this may be no word for 'helmet'",
        "this may be no word for 'cow'",
        None,
    ]


def test_a_toy_model_says_that_it_is_one_and_that_it_cannot_tell_twins_apart(cli, seed_run, photo):
    result = cli("describe", seed_run.path, "--beam=2", photo, *PAIR[:5], *PAIR[:5])
    assert "is a toy model" in result.err
    assert "cannot tell it from box 2" in result.err


@pytest.mark.system
def test_a_detector_gives_the_boxes_of_its_own_forward_pass(cli, seed_run, photo, tmp_path):
    model, processor = save_detector(tmp_path / "detector")
    image = Image.open(photo).convert("RGB")
    with torch.no_grad():
        outputs = model(**processor(images=image, return_tensors="pt"))
    scale = torch.tensor(image.size * 2)
    corners = box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1) * scale
    names = [DETECTED[label].lower().replace("_", " ") for label in outputs.logits[0, :, :-1].argmax(-1).tolist()]

    command = ["describe", seed_run.path, photo, "--detector", tmp_path / "detector", "--picture", tmp_path / "a.png"]
    rows = cli.json(*command, "--min-confidence=0")["boxes"]
    assert len(rows) > 1
    found = box_convert(torch.tensor([row["box"] for row in rows]), "xywh", "xyxy")
    distances, nearest = torch.cdist(found, corners, p=torch.inf).min(1)
    assert distances.max() <= 0.5
    assert [row["category"] for row in rows] == [names[index] for index in nearest]
    assert box_iou(found, found).fill_diagonal_(0).max() <= 0.9
    assert rows[0]["category"] in cli(*command, "--min-confidence=0").out.splitlines()[1]

    nothing = cli(*command, "--min-confidence=0.99999999")
    assert "finds no object" in nothing.err
    assert not nothing.out
    assert "The detector is needed" in cli.refuses("describe", seed_run.path, photo, "--detector", tmp_path / "lost")


@pytest.mark.system
def test_an_unknown_category_is_called_by_its_own_name(cli, speaker, photo, tmp_path):
    listener = shutil.copytree(speaker, tmp_path / "listener")

    def said(*flags):
        return [box["expressions"][0]["text"] for box in cli.json("describe", speaker, photo, *PAIR, *flags)["boxes"]]

    helmets = ["--category=Hard_Hat"] * 2
    for flags, name in [
        (helmets, "hard hat"),
        ([*helmets, "--rerank", listener], "hard hat"),
        (["--detector=none"], "object"),
    ]:
        for text, side in zip(said(*flags), ("left", "right"), strict=True):
            assert text in (f"{side} {name}", f"{name} on the {side}")
    assert said(*["--category=person"] * 2) == ["man in blue"] * 2
    assert "Did you mean person?" in cli("describe", speaker, photo, *PAIR, *["--category=persn"] * 2).err


@pytest.mark.system
def test_a_speaker_without_pixels_guesses_no_looks_of_detected_objects(cli, speaker, photo, monkeypatch):
    people = [((10.0, 20.0, 20.0, 20.0), "person", 0.9), ((80.0, 22.0, 20.0, 20.0), "person", 0.9)]
    monkeypatch.setattr(Detector, "_detect", lambda *_: [Detection(*person) for person in people])
    rows = cli.json("describe", speaker, photo)["boxes"]
    assert [row["expressions"][0]["text"] for row in rows] == ["left person", "right person"]
    rows = cli.json("describe", speaker, photo, *PAIR, "--box", 45, 50, 9, 9)["boxes"]
    assert [row["category"] for row in rows] == ["person", "person", "object"]
