"""The page of `refgen demo`, on which a person tries a speaker and a listener on their own photo."""

import base64
import io
import uuid
from collections.abc import Sequence
from typing import Any

from PIL import Image

from refgen.app.previews import preview_url
from refgen.app.server import Page
from refgen.data.limits import check_expression
from refgen.data.readers.fields import category_name
from refgen.decoding.steering import Steering
from refgen.errors import RefgenError, explain_errors, require
from refgen.inference.describe import Describer, Request
from refgen.inference.doubts import doubts
from refgen.inference.locate import Locator
from refgen.inference.stand_ins import NAMELESS
from refgen.inference.user_input import boxes_on, rgb_image
from refgen.text import normalise

_PHOTOS_KEPT = 4

Objects = Sequence[dict[str, Any]]
"""The page's objects. Each has a `box`, as xywh in pixels of the upright photo, and a `category` that may be empty."""


class Demo:
    """Answers the page. The latest few photos stay in memory, and none is written to disk.

    Args:
        describer: The speaker, with the detector that finds boxes.
        listener: Picks the box that a text means.
        beam: The width of the speaker's beam, or None for the default.
        steering: The frequency penalty and pragmatic decoding.
    """

    def __init__(self, describer: Describer, listener: Locator, beam: int | None, steering: Steering) -> None:
        self._describer = describer
        self._listener = listener
        self._beam = beam
        self._steering = steering
        self._photos: dict[str, Image.Image] = {}

    @property
    def page(self) -> Page:
        """The page, ready to be served."""
        return Page("demo", [self.add_photo, self.show_photo, self.detect, self.describe, self.locate])

    def add_photo(self, name: str, content: str) -> str:
        """Take a photo's file, whose `content` is in base 64, and return the key by which it is known."""
        with explain_errors(f"{name} is not a photo", "Choose a JPEG, PNG, WebP or HEIC file.", quote=False):
            image = Image.open(io.BytesIO(base64.b64decode(content)))
        key = uuid.uuid4().hex
        self._photos[key] = rgb_image(image, upright=True)
        self._photos = dict(list(self._photos.items())[-_PHOTOS_KEPT:])
        return key

    def show_photo(self, photo: str) -> dict[str, Any] | None:
        """Give a photo's preview and size, or None if it is no longer kept."""
        image = self._photos.get(photo)
        return {"url": preview_url(image), "size": image.size} if image else None

    def detect(self, photo: str) -> Objects:
        """Find a photo's objects."""
        detector = self._describer.detector
        if detector is None:
            raise RefgenError("The demo was started with --detector none. Drag on the photo to draw boxes.")
        detections = detector.find(self._image(photo))
        require(detections, "The detector finds no object. Drag on the photo to draw boxes.")
        return [{"box": detection.box, "category": detection.category} for detection in detections]

    def describe(self, photo: str, objects: Objects) -> Objects:
        """Describe the objects together. Each gains a `text`, any `doubt`, and a category if a model needs one."""
        request = self._request(photo, objects)
        (expressions,) = self._describer.describe_photos([request], 1, self._beam, self._steering)
        texts = [ranked[0].text for ranked in expressions]
        categories = request.categories or [""] * len(texts)
        box_doubts = doubts(request, texts, self._listener, self._describer.categories)
        rows = zip(request.boxes, categories, texts, box_doubts, strict=True)
        return [{"box": box, "category": category, "text": text, "doubt": doubt} for box, category, text, doubt in rows]

    def locate(self, photo: str, objects: Objects, text: str) -> list[float]:
        """Give the listener's probability that a text means each of the objects."""
        words = normalise(check_expression(text, "The text"))
        require(words, "Type an expression, such as 'guy on left'.")
        require(objects, "Draw or detect some boxes first.")
        return self._listener.logits([words], *self._request(photo, objects)).softmax(-1)[0].tolist()

    def _image(self, photo: str) -> Image.Image:
        require(photo in self._photos, "This photo is no longer in memory. Choose it again.")
        return self._photos[photo]

    def _request(self, photo: str, objects: Objects) -> Request:
        image = self._image(photo)
        boxes = boxes_on(image.size, [row["box"] for row in objects], "xywh-pixels")
        categories = [category_name(row["category"]) for row in objects]
        if self._listener.categories and not all(categories):  # The describer knows only what its own models need.
            detector = self._describer.detector
            found = detector.name_boxes(image, boxes) if detector else [None] * len(boxes)
            categories = [given or name or NAMELESS for given, name in zip(categories, found, strict=True)]
        request = Request(image, boxes, categories if any(categories) else None)
        return self._describer.categorised(request)
