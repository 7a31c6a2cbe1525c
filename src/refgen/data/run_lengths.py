"""Converts masks to COCO's compressed run lengths, which pycocotools works on."""

from typing import Any, cast

import numpy as np
from pycocotools import mask as coco_mask

from refgen.data.records import RunLengths, Size

_POLYGON_NUMBERS = 6
"""A polygon needs the x and y of three corners."""


def run_lengths(pixels: np.ndarray) -> RunLengths:
    """Encode a `[height, width]` mask."""
    encoded = coco_mask.encode(np.asfortranarray(pixels, dtype=np.uint8))
    return {"size": pixels.shape[:2], "counts": cast(bytes, encoded["counts"]).decode()}


def compressed(segmentation: Any, size: Size) -> Any:
    """Encode a COCO segmentation of any form on a photo of `size`, or return None if it has no polygon."""
    if isinstance(segmentation, dict):
        is_compressed = isinstance(segmentation["counts"], str)
        return segmentation if is_compressed else coco_mask.frPyObjects(segmentation, *segmentation["size"])
    width, height = size
    polygons = [polygon for polygon in segmentation if len(polygon) >= _POLYGON_NUMBERS]
    return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)) if polygons else None
