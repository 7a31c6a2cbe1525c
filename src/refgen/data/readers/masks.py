"""Reads an object's `segmentation`. Masks are optional, so one that cannot be read is only counted."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from refgen.data.readers.fields import Row
from refgen.data.records import Box, Mask
from refgen.errors import RefgenError
from refgen.files import parse_json

log = logging.getLogger(__name__)

_LARGEST_COORDINATE = 10**6
_LONGEST_RUN = 2**32 - 1
"""pycocotools crashes on masks far beyond these."""
_SLACK = 0.25
"""How far an outline's edge may be from its box's, as a share of the box's side."""


class Segmentation(NamedTuple):
    """What a row's `segmentation` gave."""

    mask: Mask | None = None
    is_unreadable: bool = False
    """True if the row has a value there that is not in COCO's form."""

    def in_pixels(self, box: Box) -> "Segmentation":
        """Count polygons as unreadable unless they outline `box`, which is in pixels. They may have another unit."""
        if not isinstance(self.mask, list):
            return self
        x, y, width, height = box
        for axis, (start, side) in enumerate([(x, width), (y, height)]):
            values = [value for polygon in self.mask for value in polygon[axis::2]]
            if not values or max(abs(min(values) - start), abs(max(values) - start - side)) > _SLACK * side:
                return Segmentation(is_unreadable=True)
        return self


def read_segmentation(row: Row) -> Segmentation:
    """Read the row's polygons or run lengths. A CSV cell holds them as JSON."""
    key = row.filled("segmentation")
    if not key:
        return Segmentation()
    value: Any = row.content[key]
    try:
        if isinstance(value, str):
            value = parse_json(value, row.place)
        mask = msgspec.convert(value, Mask | None) or None
    except (RefgenError, msgspec.ValidationError, UnicodeError):
        return Segmentation(is_unreadable=True)
    return Segmentation(mask) if mask is None or _is_possible(mask) else Segmentation(is_unreadable=True)


def _is_possible(mask: Mask) -> bool:
    """Check that a mask's numbers could be those of a photo."""
    if isinstance(mask, list):
        return all(abs(value) <= _LARGEST_COORDINATE for polygon in mask for value in polygon)
    counts = [] if isinstance(mask["counts"], str) else mask["counts"]
    has_size = all(0 < side <= _LARGEST_COORDINATE for side in mask["size"])
    return has_size and all(0 <= count <= _LONGEST_RUN for count in counts)


def report_unreadable_masks(places: Sequence[str]) -> None:
    """Warn once of the rows, at `places`, whose segmentation could not be read."""
    if places:
        log.warning(
            "%s: the segmentation is not COCO's polygons or run lengths, in pixels and written as JSON (%s in all). "
            "Those rows are read without a mask.",
            places[0],
            f"{len(places):,}",
        )
