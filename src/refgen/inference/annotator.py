"""Finds checked expressions for the boxes of photos in memory: a speaker proposes, and a listener checks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from PIL import Image

from refgen.data.annotated import Checked, Outcome
from refgen.data.boxed_photos import SourceBox
from refgen.data.limits import MAX_SEQUENCES
from refgen.data.readers.fields import category_name
from refgen.data.records import Annotations, Photo, Referent, Region
from refgen.decoding.steering import Steering
from refgen.errors import require
from refgen.inference.choosing import NO_GOOD_WORDS, Candidate, choose
from refgen.inference.describe import Describer, Expression, Request
from refgen.inference.detector import Detector
from refgen.inference.locate import Locator
from refgen.inference.place_words import by_place, has_no_noun, is_misnamed
from refgen.inference.stand_ins import NAMELESS, spoken_name, takes_any_category
from refgen.listeners.reranking import MOST_REFERENTS
from refgen.metrics.error_rules import flag_errors
from refgen.text import gist, normalise

CROWD = "crowd"
EMPTY_BOX = "empty box"
TOO_MANY_BOXES = "too many boxes"
NO_CATEGORY = "no category"
UNKNOWN_CATEGORY = "unknown category"
_FAULTS = ("wrong_side", "wrong_height", "unfinished", "repeated")


@dataclass(frozen=True)
class Choice:
    """How the expressions of a box are chosen.

    Args:
        count: The most to keep.
        beam: How many the speaker proposes.
        min_probability: The listener must give the box at least this probability.
        own_words: Whether to take the speaker's words as they are, without the rules for English.
    """

    count: int = 1
    beam: int = 20
    min_probability: float = 0.8
    own_words: bool = False

    def __post_init__(self) -> None:
        require(1 <= self.beam <= MAX_SEQUENCES, f"--beam is {self.beam}. Give 1 to {MAX_SEQUENCES}.")
        require(1 <= self.count <= self.beam, f"--count is {self.count}. Give 1 to {self.beam}, or widen --beam.")
        require(0 <= self.min_probability <= 1, f"--min-probability is {self.min_probability}. Give 0 to 1.")


class Annotator:
    """A speaker, a listener and a detector, ready to annotate photos.

    Args:
        speaker: Proposes the expressions.
        listener: Says which box each of them means.
        detector: Finds objects, and names the boxes that have no category if a model needs one. None does without.
        choice: Which expressions are kept.
    """

    def __init__(self, speaker: Describer, listener: Locator, detector: Detector | None, choice: Choice) -> None:
        self._speaker = speaker
        self._listener = listener
        self._detector = detector
        self._choice = choice
        known = [tuple(names) for names in (speaker.categories, listener.categories) if names]
        self._needs_categories = bool(known)
        self._fixed_categories = [set(map(category_name, names)) for names in known if not takes_any_category(names)]

    def identity(self, boxes_of_photos: Sequence[Sequence[SourceBox] | None]) -> dict[str, str]:
        """Identify the models and settings that are used for these photos, by the options that choose them."""
        identity = {"--speaker": self._speaker.identity, "--listener": self._listener.fingerprint}
        require(
            self._detector or None not in boxes_of_photos,
            "These photos have no boxes, so a detector must find them. Drop --detector none.",
        )
        if any(map(self._needs_detector, boxes_of_photos)):
            identity["--detector or --min-confidence"] = self._detector.identity if self._detector else "none"
        return identity | {f"--{name.replace('_', '-')}": str(value) for name, value in asdict(self._choice).items()}

    def complete(self, image: Image.Image, boxes: Sequence[SourceBox] | None) -> list[SourceBox]:
        """Have the detector find the objects if `boxes` is None, and otherwise name those that need it."""
        if boxes is None:
            assert self._detector
            return [SourceBox(box, category) for box, category, _ in self._detector.find(image)]
        if not (self._detector and self._needs_detector(boxes)):
            return list(boxes)
        names = self._detector.name_boxes(image, [box.box for box in boxes])
        return [replace(box, category=box.category or name) for box, name in zip(boxes, names, strict=True)]

    def annotate(self, images: Sequence[Image.Image], boxes: Sequence[Sequence[SourceBox]]) -> list[list[Outcome]]:
        """Give each box of each RGB image its outcome. The speaker takes the boxes of all the photos together."""
        reasons = [self._reasons_to_skip(photo_boxes) for photo_boxes in boxes]
        requests = []
        for image, photo_boxes, photo_reasons in zip(images, boxes, reasons, strict=True):
            usable = [box for box, reason in zip(photo_boxes, photo_reasons, strict=True) if not reason]
            has_categories = self._needs_categories or any(box.category for box in usable)
            categories = [box.category or NAMELESS for box in usable] if has_categories else None
            requests.append(Request(image, [box.box for box in usable], categories))
        beams = self._speaker.describe_photos(requests, self._choice.beam, self._choice.beam, Steering())

        outcomes = []
        for request, photo_beams, photo_boxes, photo_reasons in zip(requests, beams, boxes, reasons, strict=True):
            sizes = Counter(spoken_name(box.category) for box in photo_boxes)
            crowds = [box for box in photo_boxes if _is_rival_crowd(box, request)]
            checked = iter(self._check(request, photo_beams, sizes, crowds))
            outcomes.append([Outcome((), reason) if reason else next(checked) for reason in photo_reasons])
        return outcomes

    def _needs_detector(self, boxes: Sequence[SourceBox] | None) -> bool:
        if boxes is None:
            return True
        return self._needs_categories and not self._fixed_categories and not all(box.category for box in boxes)

    def _reasons_to_skip(self, boxes: Sequence[SourceBox]) -> list[str | None]:
        """Say why each box cannot be described, or None for one that can."""

        def reason(box: SourceBox) -> str | None:
            if len(boxes) > MOST_REFERENTS:
                return TOO_MANY_BOXES
            if box.crowd:
                return CROWD
            if min(box.box[2:]) <= 0:
                return EMPTY_BOX
            if any(category_name(box.category or "") not in known for known in self._fixed_categories):
                return UNKNOWN_CATEGORY if box.category else NO_CATEGORY
            return None

        return list(map(reason, boxes))

    def _check(
        self, request: Request, beams: Sequence[Sequence[Expression]], sizes: Counter[str], crowds: Sequence[SourceBox]
    ) -> list[Outcome]:
        """Choose among the beams of one photo.

        Args:
            request: The boxes that were described.
            beams: What the speaker said of each.
            sizes: Counts all of the photo's boxes by their spoken names.
            crowds: These get no words, but the listener may pick them.
        """
        categories = request.categories or [NAMELESS] * len(beams)
        names = list(map(spoken_name, categories))
        proposed = [[text for expression in beam if (text := normalise(expression.text))] for beam in beams]
        if self._choice.own_words:
            candidates = [list(map(Candidate, texts)) for texts in proposed]
        else:
            reworded = [
                self._reword(texts, name, sizes[name] == 1) for texts, name in zip(proposed, names, strict=True)
            ]
            candidates = _without_faults(reworded, request, names)

        # A box with no good candidate shows the speaker's own first words, for a review to start from.
        attempts = [texts[:1] for texts in proposed]
        texts = sorted({text for group in candidates for text, _ in group}.union(*attempts))
        boxes = [*request.boxes, *(crowd.box for crowd in crowds)]
        labels = request.categories and [*request.categories, *(crowd.category or NAMELESS for crowd in crowds)]
        rows = self._listener.logits(texts, request.image, boxes, labels).softmax(-1).tolist() if texts else []
        probabilities = dict(zip(texts, rows, strict=True))
        outcomes = choose(candidates, probabilities, self._choice.count, self._choice.min_probability)

        is_mixed = len(set(categories)) > 1
        for box, outcome in enumerate(outcomes):
            if outcome.reason == NO_GOOD_WORDS:
                shown = tuple(Checked(text, round(probabilities[text][box], 4)) for text in attempts[box])
                outcomes[box] = Outcome(shown, NO_GOOD_WORDS)
            elif names[box] == NAMELESS and is_mixed and not self._speaker.sees_pixels:
                outcomes[box] = Outcome(outcome.expressions[:1], NO_CATEGORY)  # "left object" fits the others too.
        return outcomes

    def _reword(self, texts: Sequence[str], name: str, is_alone: bool) -> list[Candidate]:
        """Turn a box's beam into candidates that call it nothing else than it is, and that guess no looks unchecked.

        Args:
            texts: The beam.
            name: The spoken name of its category.
            is_alone: Whether the photo has no other object of that name, so that the name is enough.
        """
        is_blind = not self._speaker.sees_pixels
        candidates = [Candidate(name)] if is_blind else []
        for text in texts:
            needs_name = is_blind or is_misnamed(text, name) or (name != NAMELESS and has_no_noun(text))
            if not needs_name:
                candidates.append(Candidate(text))
            elif placed := by_place(text, name):
                candidates.append(Candidate(placed))
            elif is_blind and self._listener.sees_pixels and not is_misnamed(text, name):
                candidates.append(Candidate(text, is_guess=True))
        return [candidate for candidate in dict.fromkeys(candidates) if is_alone or gist(candidate.text) != gist(name)]


def _is_rival_crowd(box: SourceBox, request: Request) -> bool:
    """Check whether a box holds a crowd of the same things as one that is described, so that words may fit both."""
    is_rival = (box.category or NAMELESS) in (request.categories or [NAMELESS])
    return box.crowd and min(box.box[2:]) > 0 and is_rival


def _without_faults(
    candidates: Sequence[Sequence[Candidate]], request: Request, names: Sequence[str]
) -> list[list[Candidate]]:
    """Drop the candidates that point to the wrong side, are unfinished or repeat themselves."""
    regions = [Region(index, 0, box, names.index(names[index])) for index, box in enumerate(request.boxes)]
    annotations = Annotations.of([Photo(0, "", *request.image.size)], regions, [], {})
    referents = [Referent(0, box, 0, "", ()) for box, group in enumerate(candidates) for _ in group]
    flags = flag_errors(annotations, referents, [text for group in candidates for text, _ in group])
    has_fault = (any(errors[fault] for fault in _FAULTS) for errors in flags)
    return [[candidate for candidate in group if not next(has_fault)] for group in candidates]
