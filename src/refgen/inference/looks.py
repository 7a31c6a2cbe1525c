"""Lets a speaker that sees no pixels use them: SigLIP weighs its beam, and the weighted expressions vote.

`python -m refgen.inference.looks DATA FOLDER` computes the typical crops that ship with refgen.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file, save
from torch import Tensor
from tqdm import tqdm

from refgen.data.dataset import Dataset
from refgen.data.records import Box, group_by
from refgen.data.scenes import ExampleSource, Scene
from refgen.errors import RefgenError, first_line
from refgen.features.hardware import choose_device
from refgen.files import atomic_file, digest
from refgen.inference.box_beam import BoxBeam
from refgen.inference.defaults import default_looks
from refgen.inference.place_words import without_place
from refgen.inference.stand_ins import NAMELESS, coco_name
from refgen.listeners.contrastive import ContrastiveListener

SIGLIP = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
"""The typical crops are embeddings of this very model."""
SHARPNESS = 45.0
"""Multiplies a difference of cosines. It was chosen on RefCOCO's validation split."""
_TYPICAL_CROPS = "typical_crops.safetensors"
_ORDERS = 4
_CROPS_PER_CATEGORY = 32
_FEWEST_CROPS = 4
_SMALLEST_SIDE = 32
"""In pixels. In a narrower crop, SigLIP sees too little."""


class Looks:
    """Scores a box's expressions by what its crop shows. SigLIP is loaded when it is first used.

    Args:
        device: auto, cpu, cuda, cuda:1, ...
    """

    def __init__(self, device: str = "auto") -> None:
        self._device = choose_device(device)

    @property
    def identity(self) -> str:
        """A digest of the model, the typical crops and their weight."""
        return digest(SIGLIP, (default_looks() / _TYPICAL_CROPS).read_bytes(), repr(SHARPNESS))

    def embed_crops(self, image: Image.Image, boxes: Sequence[Box]) -> Tensor:
        """Embed the crops of an RGB image as `[boxes, width]` unit vectors."""
        self._siglip.turn_to(None)  # What it has cached of earlier photos would otherwise pile up.
        return self._siglip.embed_crops(Scene.of_image(image, boxes))

    def scores(self, scene: Scene, beams: Mapping[int, BoxBeam]) -> dict[int, dict[str, float]]:
        """Give each text of some boxes' beams the log of its `agreement` with its beam. Boxes go by their index.

        A text's weight in the agreement is its probability, times the odds that `evidence` gives it.
        """
        differ_in_looks = [box for box, beam in beams.items() if len(set(map(without_place, beam.probabilities))) > 1]
        contrasts = self.contrasts(scene, differ_in_looks)
        scores = {}
        for box, beam in beams.items():
            texts = list(beam.probabilities)
            logits = torch.tensor([_log(probability) for probability in beam.probabilities.values()])
            if box in contrasts:
                logits += self.evidence(texts, contrasts[box])
            agreements = agreement(dict(zip(texts, logits.softmax(0).tolist(), strict=True)))
            scores[box] = {text: _log(value) for text, value in agreements.items()}
        return scores

    def contrasts(self, scene: Scene, boxes: Sequence[int]) -> dict[int, Tensor]:
        """Compute the `[width]` vector of what sets each of some boxes apart, given their indices.

        It is the box's crop less its category's typical crop. If the photo has others of that category, their mean
        takes the place of half the typical crop, so that what they all show counts for less.
        """
        if not boxes:
            return {}
        visible = [index for index, box in enumerate(scene.boxes) if not _is_small(box)]
        by_category = group_by(visible, scene.categories.__getitem__)
        rivals = {box: [other for other in by_category.get(scene.categories[box], []) if other != box] for box in boxes}
        needed = sorted(set(boxes).union(*rivals.values()))
        crops = dict(zip(needed, self.embed_crops(scene.image, [scene.boxes[box] for box in needed]), strict=True))

        contrasts = {}
        for box in boxes:
            name = coco_name(scene.categories[box] or "") or NAMELESS
            usual = self._typical.get(name, self._typical[NAMELESS]).float()
            if rivals[box]:
                usual = (usual + torch.stack([crops[rival] for rival in rivals[box]]).mean(0)) / 2
            contrasts[box] = crops[box] - usual
        return contrasts

    def evidence(self, texts: Sequence[str], contrast: Tensor) -> Tensor:
        """Say how well each text fits a box's contrast, as `[texts]` log-odds. Words of place do not count."""
        return SHARPNESS * self._siglip.embed_texts([without_place(text) for text in texts]) @ contrast

    @cached_property
    def _siglip(self) -> ContrastiveListener:
        try:
            return ContrastiveListener.load(SIGLIP).to(self._device)
        except RefgenError as error:  # Its advice is for a model that the user has named.
            raise RefgenError(
                f"Cannot load {SIGLIP.partition('@')[0]} ({first_line(error.__cause__ or error)}). Run this once with "
                "internet access. Or do without looks, which in describe and demo is --no-looks."
            ) from error

    @cached_property
    def _typical(self) -> dict[str, Tensor]:
        return load_file(default_looks() / _TYPICAL_CROPS)


def checkable(beam: BoxBeam, box: Box, category: str | None) -> BoxBeam:
    """Keep the texts whose looks can be checked, if the category is COCO's. A tiny box gets only its name and place."""
    name = coco_name(category or "")
    if not name:
        return beam
    return beam.by_place(name) if _is_small(box) else beam.rightly_named(name)


def _is_small(box: Box) -> bool:
    return min(box[2:]) < _SMALLEST_SIDE


def agreement(weights: Mapping[str, float]) -> dict[str, float]:
    """Compute each text's weighted mean similarity to all the texts, itself included.

    The similarity is the cosine of n-gram counts, averaged over n from 1 to 4. That is CIDEr without its word weights.
    """
    vectors = {text: _ngram_vector(text) for text in weights}
    centre: dict[tuple[str, ...], float] = defaultdict(float)
    for text, vector in vectors.items():
        for ngram, value in vector.items():
            centre[ngram] += weights[text] * value
    return {
        text: sum(value * centre[ngram] for ngram, value in vector.items()) / _ORDERS
        for text, vector in vectors.items()
    }


def _log(value: float) -> float:
    """Take a logarithm that stays finite at 0."""
    return math.log(max(value, sys.float_info.min))


def _ngram_vector(text: str) -> dict[tuple[str, ...], float]:
    """Count a text's n-grams, and scale those of each length to a unit vector."""
    words = tuple(text.split())
    vector = {}
    for length in range(1, _ORDERS + 1):
        counts = Counter(words[start : start + length] for start in range(len(words) - length + 1))
        norm = math.hypot(*counts.values())
        vector.update({ngram: count / norm for ngram, count in counts.items()})
    return vector


def write_typical_crops(dataset: Dataset, folder: Path) -> None:
    """Store each category's mean crop in the training photos, and the mean of those for any other category."""
    referents = dataset.split("train")
    source = ExampleSource(dataset, referents)
    looks = Looks()
    crops: dict[str, list[Tensor]] = defaultdict(list)
    for rows in tqdm(group_by(range(len(referents)), lambda row: referents[row].image_id).values(), unit=" photos"):
        scene = source.take(rows[:1])[0].scene
        # One object of each category is taken from a photo, so that no photo makes up much of a mean.
        for category, boxes in group_by(zip(scene.categories, scene.boxes, strict=True), lambda pair: pair[0]).items():
            box = max((box for _, box in boxes), key=lambda box: min(box[2:]))
            if category and not _is_small(box) and len(crops[category]) < _CROPS_PER_CATEGORY:
                crops[category] += looks.embed_crops(scene.image, [box])
    means = {name: torch.stack(rows).mean(0) for name, rows in crops.items() if len(rows) >= _FEWEST_CROPS}
    means[NAMELESS] = torch.stack(list(means.values())).mean(0)
    with atomic_file(folder / _TYPICAL_CROPS) as file:
        file.write(save({name: mean.half() for name, mean in means.items()}))


if __name__ == "__main__":
    write_typical_crops(Dataset.open(sys.argv[1]), Path(sys.argv[2]))
