"""A speaker without pixels whose beam SigLIP weighs: the vote, the evidence, and the commands that use them."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from refgen.data.scenes import Scene
from refgen.inference import looks
from refgen.inference.box_beam import BoxBeam
from refgen.inference.looks import SHARPNESS, Looks, agreement, checkable, write_typical_crops
from refgen.inference.place_words import without_place
from support.listeners import save_listener

PAIR = ["--box", 10, 20, 20, 20, "--box", 80, 20, 20, 20]


@pytest.fixture(scope="module")
def stored(toy, tmp_path_factory):
    """A tiny SigLIP, with its typical crops of the toy scenes beside it."""
    folder = tmp_path_factory.mktemp("looks")
    model, processor = save_listener("siglip", folder / "siglip")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(looks, "SIGLIP", str(folder / "siglip"))
        patch.setattr(looks, "_SMALLEST_SIDE", 1)
        write_typical_crops(toy, folder)
    return folder, model, processor


@pytest.fixture
def siglip(stored, monkeypatch):
    folder, *_ = stored
    monkeypatch.setattr(looks, "SIGLIP", str(folder / "siglip"))
    monkeypatch.setattr(looks, "default_looks", lambda: folder)
    return stored


def similarity(first, second):
    total = 0
    for length in range(1, 5):
        a, b = (Counter(zip(*(text.split()[i:] for i in range(length)), strict=False)) for text in (first, second))
        if a and b:
            total += sum(a[gram] * b[gram] for gram in a) / math.hypot(*a.values()) / math.hypot(*b.values())
    return total / 4


@pytest.mark.parametrize("seed", range(5))
def test_agreement_is_the_weighted_sum_over_all_pairs(seed):
    rng = random.Random(seed)
    weights = {" ".join(rng.choices("abc", k=rng.randint(0, 6))): rng.random() for _ in range(12)}
    expected = {text: sum(weight * similarity(text, other) for other, weight in weights.items()) for text in weights}
    assert agreement(weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("big guy in blue on the left", "guy in blue"),
        ("2nd zebra from the far right", "zebra"),
        ("top left", ""),
        ("man in front of white car", "man"),
        ("back of chair", "chair"),
        ("woman in tank top on left", "woman in tank top"),
        ("blue shirt top left", "blue shirt"),
        ("man with camera", "man with camera"),
        ("cow closest to camera", "cow"),
        ("man on a horse", "man on a horse"),
    ],
)
def test_a_crop_is_asked_about_no_place(text, kept):
    assert without_place(text) == kept


def test_a_wrong_or_missing_noun_is_mended_or_dropped():
    texts = dict.fromkeys(["left sheep", "white sheep", "top left", "brown cow", "left cow"], 0.1)
    beam = BoxBeam(texts, texts)
    large, tiny = (0, 0, 50, 50), (0, 0, 50, 20)
    assert list(checkable(beam, large, "Cow").probabilities) == ["left cow", "top left cow", "brown cow"]
    assert list(checkable(beam, tiny, "Cow").probabilities) == ["left cow", "top left cow"]
    assert checkable(beam, large, "helmet") == checkable(beam, tiny, None) == beam


@pytest.mark.system
def test_evidence_follows_from_the_models_own_forward_pass(siglip, toy):
    folder, model, processor = siglip
    image = Image.open(toy.images / "00000.png").convert("RGB")
    boxes = [(0, 0, 40, 40), (50, 10, 40, 50), (20, 20, 60, 40), (0, 30, 9, 9)]
    crops = [image.crop((x, y, x + w, y + h)).resize((16, 16), Image.Resampling.BICUBIC) for x, y, w, h in boxes]
    inputs = processor(text=["red circle", "blue"], images=crops, padding="max_length", return_tensors="pt")
    with torch.no_grad():
        outputs = model(**inputs)
    typical = load_file(folder / "typical_crops.safetensors")["object"].float()
    helmet, other_helmet, lone_hat, _ = outputs.image_embeds
    expected = {0: helmet - (typical + other_helmet) / 2, 2: lone_hat - typical}

    seeing = Looks("cpu")
    contrasts = seeing.contrasts(Scene.of_image(image, boxes, ["helmet", "helmet", "hat", "hat"]), [0, 2])
    for box, contrast in expected.items():
        evidence = seeing.evidence(["red circle on the left", "top blue", "left"], contrasts[box])
        assert evidence.tolist() == pytest.approx([*(SHARPNESS * outputs.text_embeds @ contrast).tolist(), 0], abs=1e-4)


@pytest.mark.system
@pytest.mark.parametrize("colour", ["red", "blue"])
def test_what_the_crop_shows_decides(cli, seed_run, toy, siglip, tmp_path, monkeypatch, colour):
    monkeypatch.chdir(tmp_path)
    has_choice = []

    def evidence(self, texts, contrast):
        has_choice.append(any(colour in text.split() for text in texts))
        return torch.tensor([100.0 * (colour in text.split()) for text in texts])

    monkeypatch.setattr(Looks, "evidence", evidence)
    (box,) = cli.json("describe", seed_run.path, toy.images / "00000.png", *PAIR[:5], "--looks")["boxes"]
    assert [colour in box["expressions"][0]["text"].split()] == has_choice

    has_choice.clear()
    cli("export", seed_run.path, "--out", "export")
    scores = cli.json("evaluate", "export", "--data", toy.path, "--looks", "--no-meteor", "--out", "said.json")
    said = [row["sent"].split() for row in json.loads(Path("said.json").read_text())["predictions"]]
    assert 0 < sum(colour in words for words in said) == sum(has_choice)
    assert "decoding:beam30-looks" in scores["signature"]
    assert "(and gold labels) and SigLIP's crops" in scores["signature"]


def test_looks_need_a_beam(cli, seed_run, toy):
    assert "--looks or --rerank" in cli.refuses("evaluate", seed_run.path, "--looks", "--rerank")
    for flags in (["--beam=1"], ["--sample"]):
        assert "--beam 2 or wider" in cli.refuses("evaluate", seed_run.path, "--looks", *flags)
    command = ["describe", seed_run.path, toy.images / "00000.png", *PAIR, "--looks", "--beam=1"]
    assert "--beam 2 or wider" in cli.refuses(*command)


@pytest.mark.system
def test_without_siglip_the_message_names_the_way_round(cli, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(looks, "SIGLIP", str(tmp_path / "lost"))
    command = ["describe", toy.images / "00000.png", "--box", 5, 20, 40, 40, "--box", 70, 20, 40, 40]
    assert "--no-looks" in cli.refuses(*command, *["--category=cup"] * 2)
    assert "left object" in cli(*command, "--detector=none").out  # Places alone need no SigLIP.
