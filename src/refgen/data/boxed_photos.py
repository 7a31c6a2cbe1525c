"""The photos and boxes that `refgen annotate` is given, and how they are brought into pixels of the upright file."""

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from refgen.data.photos import TO_UPRIGHT, Header
from refgen.data.records import Box, Mask, Photo, Size
from refgen.data.run_lengths import compressed, run_lengths

NO_ID = -1
"""The id of a photo whose source gives it none."""

_DECIMALS = 2
_SWAPS_AXES = (5, 6, 7, 8)
_MIRRORS_ACROSS = (2, 3, 6, 7)
_MIRRORS_DOWN = (3, 4, 7, 8)
"""What each EXIF orientation does to the stored pixels, in this order."""


@dataclass(frozen=True, slots=True)
class SourceBox:
    """An object as its source gives it."""

    box: Box
    category: str | None = None
    category_id: int | None = None
    ann_id: int | None = None
    crowd: bool = False
    split: str | None = None
    mask: Mask | None = None
    ids: dict[str, str | int] = field(default_factory=dict)
    """Any ids that it has besides `ann_id`, under the source's names for them."""


@dataclass(frozen=True, slots=True)
class BoxedPhoto:
    """A photo with its objects."""

    photo: Photo
    """Its size and orientation are those that the boxes refer to."""
    boxes: list[SourceBox] | None
    """None if a detector is to find them."""
    split: str | None = None
    """The split of the boxes that have none of their own."""


def rounded(box: Box) -> Box:
    """Round a box that was computed to hundredths of a pixel, which is how COCO writes its own."""
    return cast(Box, tuple(round(float(value), _DECIMALS) + 0 for value in box))


def on_upright_file(boxed: BoxedPhoto, header: Header) -> BoxedPhoto:
    """Turn and scale the boxes and masks, so that they refer to the photo's file as a viewer shows it."""
    photo = boxed.photo
    change = _Change(photo.size, 1 if photo.upright else header.orientation, header.size(upright=True))
    upright = photo._replace(width=change.new_size[0], height=change.new_size[1], upright=True)
    if not boxed.boxes or (change.orientation == 1 and change.size == change.new_size):
        return replace(boxed, photo=upright)
    boxes = [replace(box, box=change.box(box.box), mask=box.mask and change.mask(box.mask)) for box in boxed.boxes]
    return replace(boxed, photo=upright, boxes=boxes)


@dataclass(frozen=True)
class _Change:
    """Turns what refers to a photo of `size` by an EXIF `orientation`, and scales it to `new_size`."""

    size: Size
    orientation: int
    new_size: Size

    def points(self, points: np.ndarray) -> np.ndarray:
        """Move `[points, 2]` of x and y."""
        shares = points / self.size
        if self.orientation in _SWAPS_AXES:
            shares = shares[:, ::-1]
        mirrors = [self.orientation in _MIRRORS_ACROSS, self.orientation in _MIRRORS_DOWN]
        return np.where(mirrors, 1 - shares, shares) * self.new_size

    def box(self, box: Box) -> Box:
        x, y, width, height = box
        corners = self.points(np.array([[x, y], [x + width, y + height]]))
        return rounded((*corners.min(0), *np.ptp(corners, axis=0)))

    def mask(self, mask: Mask) -> Mask:
        if isinstance(mask, list):
            outlines = [np.array(polygon[: len(polygon) // 2 * 2]).reshape(-1, 2) for polygon in mask]
            return [self.points(outline).round(_DECIMALS).ravel().tolist() for outline in outlines]
        image = Image.fromarray(coco_mask.decode(compressed(mask, self.size)))
        if self.orientation != 1:
            image = image.transpose(TO_UPRIGHT[self.orientation])
        return run_lengths(np.asarray(image.resize(self.new_size, Image.Resampling.NEAREST)))
