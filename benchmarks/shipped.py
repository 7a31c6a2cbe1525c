"""Writes what `refgen describe` says of a data set's held-out referents, and its controls, for `refgen table`.

Every object of a photo is described together, as a user's boxes are.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

import refgen
from refgen.data.dataset import Dataset
from refgen.data.records import Box, Predictions, group_by
from refgen.data.scenes import Example, ExampleSource
from refgen.data.writers.predictions import write_predictions
from refgen.decoding.steering import Steering
from refgen.errors import RefgenError
from refgen.features.names import LABELS
from refgen.inference.defaults import default_listener, default_speaker
from refgen.inference.describe import Describer, Request
from refgen.inference.looks import Looks


class GivenCrops(Looks):
    """Takes the crops' embeddings that it is handed, so that each is computed once and can be swapped."""

    crops: dict[Box, Tensor]

    def embed_crops(self, image: Image.Image, boxes: Sequence[Box]) -> Tensor:
        return torch.stack([self.crops[box] for box in boxes])


class NoEvidence(GivenCrops):
    """Lets the beam vote with the speaker's probabilities alone."""

    def evidence(self, texts: Sequence[str], contrast: Tensor) -> Tensor:
        return torch.zeros(len(texts))


def swapped(crops: Sequence[Tensor], groups: Sequence[Sequence[str | None]]) -> list[Tensor]:
    """Give each box the crop of a random box of its group in another photo, or its own if there is none."""
    rng = random.Random(0)
    places = [(photo, box) for photo, names in enumerate(groups) for box in range(len(names))]
    members = group_by(places, lambda place: groups[place[0]][place[1]])
    result = [rows.clone() for rows in crops]
    for photo, box in places:
        if others := [place for place in members[groups[photo][box]] if place[0] != photo]:
            other_photo, other_box = rng.choice(others)
            result[photo][box] = crops[other_photo][other_box]
    return result


def describe(
    describer: Describer, photos: Sequence[Sequence[Example]], crops: Sequence[Tensor], has_categories: bool
) -> dict[int, str]:
    """Describe the photos, each of which is given as its referents, and map each referent's id to its text."""
    said = {}
    for examples, rows in zip(tqdm(photos, unit=" photos", mininterval=10), crops, strict=True):
        scene = examples[0].scene
        if describer.looks:
            describer.looks.crops = dict(zip(scene.boxes, rows, strict=True))
        request = Request(scene.image, list(scene.boxes), scene.categories if has_categories else None)
        (expressions,) = describer.describe_photos([request], 1, None, Steering())
        said.update({example.ref_id: expressions[example.target][0].text for example in examples})
    return said


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipped", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a prepared data set, with its photos")
    parser.add_argument("--splits", nargs="+", default=["val", "testA", "testB"], help="the held-out ones")
    parser.add_argument("--out", type=Path, default=Path("predictions/shipped"), help="files that it has are kept")
    options = parser.parse_args()
    dataset = Dataset.open(options.data)
    referents = [referent for split in options.splits for referent in dataset.split(split)]
    examples = ExampleSource(dataset, referents).take(range(len(referents)))
    photos = list(group_by(examples, lambda example: example.scene).values())
    scenes = [examples[0].scene for examples in photos]

    describer = refgen.load(default_speaker())
    describer.rerank_with(default_listener())
    describer.may_guess = False
    looks = GivenCrops()
    crops = [Looks.embed_crops(looks, scene.image, scene.boxes) for scene in tqdm(scenes, "Crops", mininterval=10)]
    systems = {
        "gold": (looks, crops, True),
        "shuffled": (looks, swapped(crops, [[None] * len(scene.boxes) for scene in scenes]), True),
        "shuffled-in-category": (looks, swapped(crops, [scene.categories for scene in scenes]), True),
        "vote": (NoEvidence(), crops, True),
        "no-looks": (None, crops, True),
        "detected": (looks, crops, False),
    }
    for name, (describer.looks, system_crops, has_categories) in systems.items():
        file = options.out / f"{name}.json"
        if not file.exists():
            origin = {"backbone": LABELS} if has_categories else {}
            if describer.looks is looks:
                origin["looks"] = looks.identity
            write_predictions(file, Predictions(describe(describer, photos, system_crops, has_categories), origin))


if __name__ == "__main__":
    try:
        main()
    except RefgenError as error:
        sys.exit(f"error: {error}")
