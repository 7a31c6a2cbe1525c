"""An object's nearest neighbours of its own category, and where they stand (Yu et al. 2016)."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from refgen.data.records import Annotations, Referent, Region

NEIGHBOURS = 5
NONE = -1


def kind(region: Region) -> tuple[int, bool, int]:
    """Equal for objects of one image and category. Those with no category count as one more."""
    return region.image_id, region.category_id is None, region.category_id or 0


def in_order(regions: Iterable[Region]) -> list[Region]:
    """By image, then category, then id."""
    return sorted(regions, key=lambda region: (kind(region), region.id))


def objects_around(annotations: Annotations, referents: Iterable[Referent]) -> list[Region]:
    """Every annotated object on the referents' images, `in_order`."""
    images = {referent.image_id for referent in referents}
    return in_order(region for region in annotations.regions.values() if region.image_id in images)


def nearest_neighbours(regions: Sequence[Region]) -> np.ndarray:
    """`[regions, 5]` positions in `regions`, which are `in_order`: nearest centre first, then NONE."""
    boxes = _boxes(regions)
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    sizes = np.array([len(list(group)) for _, group in groupby(regions, kind)])
    starts = sizes.cumsum() - sizes
    found = np.full((len(regions), NEIGHBOURS), NONE)
    for size in np.unique(sizes[sizes > 1]):  # all groups of one size at once
        members = starts[sizes == size, None] + np.arange(size)
        distances = np.square(centres[members][:, :, None] - centres[members][:, None]).sum(-1)
        distances[:, range(size), range(size)] = np.inf
        count = min(size - 1, NEIGHBOURS)
        found[members, :count] = members[:, :1, None] + distances.argsort(-1, kind="stable")[..., :count]
    return found


def location_differences(regions: Sequence[Region], neighbours: np.ndarray) -> np.ndarray:
    """`[regions, 25]`: each neighbour's corners, from the object's centre in units of its size, and relative area.

    As a unit, a side of under a pixel counts as one pixel. A missing neighbour gives zeros.
    """
    boxes = _boxes(regions)
    centre, unit = (boxes[:, :2] + boxes[:, 2:] / 2)[:, None], boxes[:, None, 2:].clip(min=1)
    corner, size = boxes[neighbours, :2], boxes[neighbours, 2:]
    parts = (corner - centre) / unit, (corner + size - centre) / unit, (size / unit).prod(-1, keepdims=True)
    differences = np.where(neighbours[..., None] == NONE, 0, np.concatenate(parts, axis=-1))
    return differences.reshape(len(regions), -1).astype(np.float32)


def _boxes(regions: Sequence[Region]) -> np.ndarray:
    return np.array([region.box for region in regions], dtype=np.float64).reshape(-1, 4)
