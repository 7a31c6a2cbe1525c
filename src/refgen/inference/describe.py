"""Generates expressions for boxes on any photo, for `refgen describe` and `refgen.load`."""

import logging
import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from refgen.batches.blocks import NEIGHBOURS, OBJECTS
from refgen.batches.object_tables import ObjectTables
from refgen.data.limits import MAX_SEQUENCES
from refgen.data.orientation import is_upright
from refgen.data.records import Box, group_by
from refgen.data.scenes import Scene
from refgen.data.toy import is_toy_vocabulary
from refgen.decoding.steering import Steering, Unroll
from refgen.errors import require, suggestion
from refgen.features.hardware import choose_device
from refgen.files import digest
from refgen.inference.box_beam import BoxBeam, search_beams
from refgen.inference.defaults import BEAM, BEAM_FOR_LOOKS
from refgen.inference.detector import Detector
from refgen.inference.looks import Looks, checkable
from refgen.inference.opening import OpenedModel
from refgen.inference.photo_encoder import PhotoEncoder
from refgen.inference.stand_ins import NAMELESS, StandIns, spoken_name, takes_any_category
from refgen.inference.user_input import boxes_on, category_list, rgb_image
from refgen.listeners.reranking import MOST_REFERENTS, rank_jointly, rerank_photo

if TYPE_CHECKING:
    from refgen.inference.locate import Locator

log = logging.getLogger(__name__)

_LISTENER_WEIGHT = 0.2
"""The weight of the listener's log-probability beside the score of `Looks`."""


class Expression(NamedTuple):
    """What a speaker says of a box."""

    text: str
    probability: float
    """The probability of the whole expression, among all that the speaker can generate for the box, unsteered."""


class Request(NamedTuple):
    """A photo to describe: an RGB image, boxes that `boxes_on` has checked, and perhaps their categories.

    A box that has no category, among others that have one, has an empty one.
    """

    image: Image.Image
    boxes: list[Box]
    categories: Sequence[str] | None


class _Encoded(NamedTuple):
    """A photo's features, without its pixels."""

    tables: ObjectTables
    place_names: list[str | None]
    """For each box that is described by its place alone, what it is called."""


class _Target(NamedTuple):
    """A box to describe: the features of its photo, and its row among that photo's boxes."""

    tables: ObjectTables
    row: int


class Describer:
    """A speaker together with its backbone, ready to describe new photos. `refgen.load` makes one.

    Args:
        opened: A model of any kind, from `open_model`.
        device: auto, cpu, cuda, cuda:1, ...
    """

    def __init__(self, opened: OpenedModel, device: str = "auto") -> None:
        require(opened.model.speaks, f"{opened.path} is a listener, so it cannot describe. Give a speaker's run.")
        self._opened = opened
        self._model = opened.model
        self._encoder = PhotoEncoder.of(opened, device)
        self._device = choose_device(device)
        self._warned_of_lone_box = False
        self._unknown_categories: set[str] = set()
        self._model.speaker.to(self._device)
        self.reranker: Locator | None = None
        """The listener that `rerank_with` has opened."""
        self.looks: Looks | None = None
        """Chooses among each beam by what the box's crop shows."""
        self.detector: Detector | None = Detector(device=device)
        """Names the boxes that have no category, if the speaker or the reranker needs one. None does without."""
        self.may_guess = True
        """Whether looks, such as colours, may be named though neither the speaker nor the reranker sees pixels."""
        if is_toy_vocabulary(self._model.vocabulary.words):
            log.warning("%s is a toy model. It knows only drawn shapes, and nothing of real photos.", opened.path)

    @property
    def categories(self) -> Sequence[str]:
        """The categories that the speaker knows, if it sees labels."""
        return self._encoder.categories

    @property
    def sees_pixels(self) -> bool:
        """Whether the speaker looks at the photo. One on the `labels` backbone does so only through `looks`."""
        return self._encoder.backbone is not None or self.looks is not None

    def rerank_with(self, listener: str | Path) -> None:
        """Have a listener of any kind order each beam from now on, jointly for the boxes of a photo."""
        from refgen.inference.locate import Locator  # slow to import

        opened = self._opened
        if opened.run and Path(listener).resolve() == opened.path.resolve():
            self._model.require_listener(str(opened.path))
            self.reranker = Locator(listener, str(self._device), opened.backbone_weights, opened.dataset)
        else:
            self.reranker = Locator(listener, str(self._device))

    def describe(
        self,
        image: str | os.PathLike[str] | Image.Image,
        boxes: Sequence[Sequence[float]],
        *,
        best: int = 1,
        beam: int | None = None,
        categories: Sequence[str] | None = None,
        box_format: str | None = None,
        frequency_penalty: float = 0.0,
        pragmatic: float = 1.0,
        orientation: str | None = None,
    ) -> list[list[Expression]]:
        """Return the `best` expressions of each box's beam, which are the likeliest unless looks or a reranker choose.

        Args:
            image: A photo's file, or a Pillow image.
            boxes: x, y, width and height in pixels, unless `box_format` says otherwise. A list, array or tensor.
            best: How many expressions to give for a box.
            beam: The beam's width, which is raised to `best` if that is larger. 1 is greedy decoding. The default is
                10, or 30 with `looks`.
            categories: One for each box. A run that sees COCO's labels takes any name, and gets missing ones from a
                detector. One that sees other labels needs those. Other runs use them to tell which boxes are
                neighbours, and without them treat all boxes as one category.
            box_format: xywh, xyxy or cxcywh, or one of those followed by -fractions.
            frequency_penalty: Above 0, such as 0.3, the search favours words that were rare in training.
            pragmatic: Below 1, such as 0.7, it avoids words that also fit the other boxes of the category.
            orientation: With upright, the default, boxes refer to the photo as a viewer shows it, which obeys its
                EXIF tag. With stored, they refer to the pixels as they are stored.
        """
        pixels = rgb_image(image, is_upright(orientation))
        request = Request(pixels, boxes_on(pixels.size, boxes, box_format), categories)
        return self.describe_photos([request], best, beam, Steering(frequency_penalty, pragmatic))[0]

    def describe_photos(
        self, requests: Iterable[Request], best: int, beam: int | None, steering: Steering
    ) -> list[list[list[Expression]]]:
        """Describe the boxes of several photos, which share their batches unless the decoding is pragmatic.

        Args:
            requests: The photos. Each image is let go as soon as it is encoded.
            best: How many expressions to give for a box.
            beam: The beam's width, or None for the default.
            steering: The frequency penalty and pragmatic decoding.

        Returns:
            For each photo and each of its boxes, the expressions.
        """
        if beam is None:
            beam = BEAM_FOR_LOOKS if self.looks else BEAM
        for name, value in (("best", best), ("beam", beam)):
            require(
                isinstance(value, int) and 1 <= value <= MAX_SEQUENCES,
                f"--{name} is {value!r}. It must be a whole number from 1 to {MAX_SEQUENCES}.",
            )
        requests = map(self.categorised, requests)
        if self.reranker or self.looks:
            flag = "--looks" if self.looks else "--rerank"
            require(beam > 1, f"{flag} chooses among the expressions of a beam. Give it --beam 2 or wider.")
            return [self._describe_jointly(request, best, beam, steering) for request in requests]
        encoded = [self._encode(request) if request.boxes else None for request in requests]
        photos = [photo for photo in encoded if photo]

        beams = []
        if steering.needs_distractors:  # Each photo is steered by its own objects.
            for photo in photos:
                beams += self._describe_together([photo], best, beam, steering)
        elif photos:
            beams = self._describe_together(photos, best, beam, steering)

        remaining = (_expressions(box_beam, islice(box_beam.probabilities, best)) for box_beam in beams)
        box_counts = [len(photo.place_names) if photo else 0 for photo in encoded]
        return [list(islice(remaining, count)) for count in box_counts]

    def categorised(self, request: Request) -> Request:
        """Fill in the categories that the speaker or the reranker needs, from the detector or else as "object"."""
        image, boxes, categories = request
        if categories is not None:
            categories = category_list(categories, len(boxes))
        names = categories or [""] * len(boxes)
        if all(names) or not self._fills_in_categories:
            return Request(image, boxes, categories)
        found = self.detector.name_boxes(image, boxes) if self.detector else [None] * len(boxes)
        return Request(image, boxes, [given or name or NAMELESS for given, name in zip(names, found, strict=True)])

    @property
    def _fills_in_categories(self) -> bool:
        listener_categories = self.reranker.categories if self.reranker else ()
        known = [tuple(names) for names in (self.categories, listener_categories) if names]
        return bool(known) and all(map(takes_any_category, known))

    @property
    def identity(self) -> str:
        """A digest of the speaker, its backbone, and whatever else chooses its words or names the boxes."""
        model = self._model
        speaker = digest(model.fingerprint, model.features, model.backbone, repr(model.speaker.config))
        if self._fills_in_categories:
            speaker = digest(speaker, self.detector.name if self.detector else "", repr(self.may_guess))
        if self.looks:
            speaker = digest(speaker, self.looks.identity)
        return digest(speaker, self.reranker.fingerprint) if self.reranker else speaker

    def check_categories(self, categories: Sequence[str] | None) -> None:
        """Refuse the categories of a photo's boxes if the speaker sees labels, and they are missing or unknown."""
        if self._fills_in_categories:
            return
        self._encoder.category_ids(categories)
        if self.reranker:
            self.reranker.check_categories(categories)

    def _describe_jointly(self, request: Request, best: int, beam: int, steering: Steering) -> list[list[Expression]]:
        """Describe the boxes of one photo, and keep the `best` of each beam as the looks and the listener order it."""
        if not request.boxes:
            return []
        require(
            len(request.boxes) <= MOST_REFERENTS,
            f"The words of a photo's boxes are chosen jointly, and one has {len(request.boxes):,}, over the limit of "
            f"{MOST_REFERENTS}. Cut it into tiles, or give --beam 1 without --rerank and --looks.",
        )
        beams = self._describe_together([self._encode(request)], max(best, beam), beam, steering)
        if self.looks:
            categories = request.categories or [""] * len(beams)
            beams = list(map(checkable, beams, request.boxes, categories))
            scores = self.looks.scores(Scene.of_image(request.image, request.boxes, categories), dict(enumerate(beams)))
            rankings = rank_jointly(self._with_listener(list(scores.values()), request, beams))
        else:
            perplexities = [box_beam.perplexities for box_beam in beams]
            rankings = rerank_photo(perplexities, self._listener_logits(request, beams))
        return [_expressions(box_beam, ranking[:best]) for box_beam, ranking in zip(beams, rankings, strict=True)]

    def _listener_logits(self, request: Request, beams: Sequence[BoxBeam]) -> dict[str, Tensor]:
        """Give each text of the beams the reranker's `[boxes]` logits."""
        assert self.reranker
        texts = sorted({text for box_beam in beams for text in box_beam.probabilities if text})
        logits = {"": torch.zeros(len(beams))}  # An empty text says nothing of any box.
        if texts:
            logits.update(zip(texts, self.reranker.logits(texts, *request), strict=True))
        return logits

    def _with_listener(
        self, scores: list[dict[str, float]], request: Request, beams: Sequence[BoxBeam]
    ) -> list[dict[str, float]]:
        """Add to each box's scores any reranker's log-probability of that box."""
        if not self.reranker:
            return scores
        log_probs = {text: row.log_softmax(0).tolist() for text, row in self._listener_logits(request, beams).items()}
        return [
            {text: score + _LISTENER_WEIGHT * log_probs[text][box] for text, score in box_scores.items()}
            for box, box_scores in enumerate(scores)
        ]

    def _encode(self, request: Request) -> _Encoded:
        image, boxes, categories = request
        self._encoder.category_ids(categories)  # A refusal comes before any warning.
        if len(boxes) == 1:
            self._warn_of_lone_box()
        place_names = self._place_names(categories) if categories else [None] * len(boxes)
        return _Encoded(self._encoder.encode_boxes(image, boxes, categories), list(place_names))

    def _place_names(self, categories: Sequence[str]) -> list[str | None]:
        """Name each box of which nothing but the category and the place may be said, and give None for the others."""
        stand_ins = StandIns(self.categories, categories)
        for name in sorted(set(stand_ins.unknown) - self._unknown_categories):
            self._unknown_categories.add(name)
            message = "The speaker knows no category '%s', so it describes such objects by their place alone.%s"
            log.info(message, name, suggestion(name, self.categories))
        may_name_looks = self.may_guess or self.sees_pixels or (self.reranker and self.reranker.sees_pixels)
        return [
            spoken_name(category) if is_unknown or not may_name_looks else None
            for category, is_unknown in zip(categories, stand_ins.is_unknown, strict=True)
        ]

    def _warn_of_lone_box(self) -> None:
        sees_neighbours = self._model.speaker.widths.keys() & {*NEIGHBOURS, *OBJECTS}
        if sees_neighbours and not self._warned_of_lone_box:
            self._warned_of_lone_box = True
            log.warning(
                "%s compares an object with its neighbours, and one box has none. Give the other objects' boxes too.",
                self._opened.path,
            )

    def _describe_together(self, photos: Sequence[_Encoded], best: int, beam: int, steering: Steering) -> list[BoxBeam]:
        """Describe every box of some photos, in their order. Any distractors are those of the first photo."""
        speaker = self._model.speaker
        counts = self._opened.require_token_counts() if steering.frequency_penalty else ()
        unroll = steering.on(speaker, counts, photos[0].tables)
        batch_size = max(1, speaker.sequences_per_batch // (max(beam, best) * steering.cost))
        targets = [_Target(tables, row) for tables, _ in photos for row in range(len(tables.referred))]
        place_names = [name for photo in photos for name in photo.place_names]
        if any(place_names):  # Rewording drops some of the beam, so all of it is needed.
            best = max(best, beam)
        beams = []
        for start in range(0, len(targets), batch_size):
            beams += self._search(targets[start : start + batch_size], unroll, beam, best)
        return [
            box_beam.by_place(name) if name else box_beam for box_beam, name in zip(beams, place_names, strict=True)
        ]

    @torch.no_grad()
    def _search(self, targets: Sequence[_Target], unroll: Unroll, beam: int, best: int) -> list[BoxBeam]:
        """Run beam search on one batch of boxes."""
        unrolling = unroll(self._features(targets), torch.tensor([target.row for target in targets]))
        return search_beams(unrolling, beam, best, self._model.tokenizer)

    def _features(self, targets: Sequence[_Target]) -> dict[str, Tensor]:
        """Gather each of the speaker's blocks as `[targets, ...]`. The targets of one photo must be consecutive."""
        widths = self._model.speaker.widths
        per_photo = []
        for tables, group in group_by(targets, lambda target: target.tables).items():
            objects = tables.referred[[target.row for target in group]]
            per_photo.append(tables.features(objects, widths))
        return {name: torch.cat([features[name] for features in per_photo]).to(self._device) for name in widths}


def _expressions(box_beam: BoxBeam, texts: Iterable[str]) -> list[Expression]:
    return [Expression(text, box_beam.probabilities[text]) for text in texts]
