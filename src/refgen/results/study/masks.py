"""An object's mask, held as run lengths, so that a large photo's masks are small and quick to ask."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco

from refgen.data.records import Size
from refgen.data.run_lengths import compressed


class Mask:
    """Holds a mask as COCO's uncompressed RLE.

    Args:
        counts: The lengths of runs of pixels that are off and on in turn, down each column.
        size: The photo's width and height.
    """

    def __init__(self, counts: Sequence[int], size: Size) -> None:
        self.counts = list(counts)
        self.area = sum(self.counts[1::2])
        self._width, self._height = size
        self._ends = np.cumsum(self.counts)

    @classmethod
    def from_coco(cls, segmentation: Any, size: Size) -> "Mask | None":
        """Read a COCO segmentation. Returns None if it covers no pixel.

        Args:
            segmentation: Polygons, or an RLE whose counts are a list or a string.
            size: The photo's width and height.
        """
        encoded = compressed(segmentation, size)
        if encoded is None:
            return None
        width, height = size
        pixels = coco.decode(encoded)
        if pixels.shape != (height, width):  # An RLE may have been made at another scale than its boxes.
            rows = np.arange(height) * pixels.shape[0] // height
            columns = np.arange(width) * pixels.shape[1] // width
            pixels = pixels[np.ix_(rows, columns)]
        down_the_columns = pixels.ravel(order="F").astype(bool)
        changes = np.flatnonzero(np.diff(down_the_columns, prepend=False))
        if not changes.size:
            return None
        return cls(np.diff([0, *changes, width * height]).tolist(), size)

    def holds(self, point: Sequence[float], reach: float = 0) -> bool:
        """Check whether the mask has a pixel within `reach` of a point, both across and down."""
        left, right = _pixel_range(point[0], reach, self._width)
        top, bottom = _pixel_range(point[1], reach, self._height)
        column_starts = np.arange(left, right + 1) * self._height
        first_runs = np.searchsorted(self._ends, column_starts + top, side="right")
        last_runs = np.searchsorted(self._ends, column_starts + bottom, side="right")
        # The odd runs are on. A column that crosses from one run to another meets an odd one too.
        return bool(np.any((first_runs % 2 == 1) | (first_runs != last_runs)))


def _pixel_range(position: float, reach: float, side: int) -> tuple[int, int]:
    """Return the first and the last pixel within `reach` of a position, on a side of the photo."""
    first = min(max(math.floor(position - reach), 0), side - 1)
    last = min(max(math.floor(position + reach), 0), side - 1)
    return first, last
