"""Writes three variants of a data set's validation split that are hard for a listener, for `refgen table`.

`named` asks for each small object that is alone in its category, by that category's name. `worded` puts the name among
words for which the scene listener has no template. `no-categories` has people's expressions, and the boxes alone.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from refgen.data.dataset import Dataset, write_dataset
from refgen.data.records import Annotations, Referent, Region
from refgen.errors import RefgenError, require
from refgen.features.neighbours import group_key
from refgen.text import normalise

SMALL = 0.02
"""A small object covers less than this share of its photo."""


def is_small(annotations: Annotations, region: Region) -> bool:
    photo = annotations.photos[region.image_id]
    _, _, width, height = region.box
    return width * height / (photo.width * photo.height) < SMALL


def small_objects(annotations: Annotations, wording: str) -> Annotations:
    """Refer to each small object that is alone in its category, with its name in `wording`."""
    members = Counter(map(group_key, annotations.regions.values()))
    referents = []
    for region in annotations.regions.values():
        if members[group_key(region)] == 1 and not region.crowd and is_small(annotations, region):
            name = normalise(annotations.categories[region.category_id])
            referents.append(Referent(region.id, region.id, region.image_id, "val", (wording.format(name),)))
    return replace(annotations, referents=referents)


def without_categories(annotations: Annotations) -> Annotations:
    regions = {key: region._replace(category_id=None) for key, region in annotations.regions.items()}
    return replace(annotations, regions=regions, categories={})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.probes", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a prepared data set")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the three data sets")
    options = parser.parse_args()
    require(not options.out.exists(), f"{options.out} exists. Give --out a new folder.")
    dataset = Dataset.open(options.data)
    validation = dataset.annotations.on_images({referent.image_id for referent in dataset.split("val")})
    variants = {
        "named": small_objects(validation, "{}"),
        "worded": small_objects(validation, "little {} we can see"),
        "no-categories": without_categories(validation),
    }
    for name, annotations in variants.items():
        write_dataset(options.out / name, annotations, name=name, toy=dataset.toy, images=None)


if __name__ == "__main__":
    try:
        main()
    except RefgenError as error:
        sys.exit(f"error: {error}")
