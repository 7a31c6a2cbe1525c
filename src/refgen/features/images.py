"""The one image loader, and the two views of a photo that a backbone sees."""

import io
import logging
import math
import threading
from pathlib import Path

import numpy as np
from PIL import Image

from refgen.data.records import Box
from refgen.errors import RefgenError, first_line
from refgen.files import read_bytes

log = logging.getLogger(__name__)


class ImageLoader:
    """Gives RGB images at their annotated size, and says once if it had to resize. Threads may share one.

    EXIF rotation is ignored: COCO's boxes refer to the pixels as they are stored.
    """

    def __init__(self) -> None:
        self._notice = threading.Lock()

    def load(self, path: Path, size: tuple[int, int] | None = None) -> Image.Image:
        content = read_bytes(path)
        try:
            with Image.open(io.BytesIO(content)) as stored:
                image = _to_rgb(stored)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
            raise RefgenError(f"{path} is not a whole image ({cause}). Copy it again.") from error
        if size is None or image.size == size:
            return image
        if self._notice.acquire(blocking=False):  # never released, so only the first caller gets it
            log.warning(
                "%s is %d×%d but was annotated at %d×%d. It and any other resized copies are scaled back, "
                "so the boxes fit, but lost detail stays lost.",
                *(path, *image.size, *size),
            )
        return image.resize(size, Image.Resampling.BILINEAR)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image.convert("RGB")


def whole_view(image: Image.Image, side: int) -> np.ndarray:
    """The photo squashed to a square."""
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))


def region_view(image: Image.Image, box: Box, side: int, fill: tuple[int, ...]) -> np.ndarray:
    """The box's pixels at their own aspect ratio, centred on a square of `fill`.

    The box is cut to the image and is at least one pixel each way.
    """
    x, y, width, height = box
    left, right = _span(x, width, image.width)
    top, bottom = _span(y, height, image.height)
    scale = side / max(right - left, bottom - top)
    size = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))
    crop = image.crop((left, top, right, bottom)).resize(size, Image.Resampling.BILINEAR)
    canvas = Image.new("RGB", (side, side), fill)
    canvas.paste(crop, ((side - size[0]) // 2, (side - size[1]) // 2))
    return np.asarray(canvas)


def _span(start: float, length: float, limit: int) -> tuple[int, int]:
    first = min(max(math.floor(start), 0), limit - 1)
    return first, min(max(math.ceil(start + length), first + 1), limit)
