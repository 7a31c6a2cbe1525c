"""Lets a model that was trained on COCO's labels take any category.

Such a model knows an object only by its category and its box. So it can tell helmets apart by their places just as it
tells zebras apart. It is shown "zebra" in place of "helmet", and the words are changed back.
"""

import re
from collections.abc import Sequence
from functools import cache
from itertools import cycle

from refgen.data.readers.coco import CATEGORIES
from refgen.data.readers.fields import bare, category_name
from refgen.text import normalise

NAMELESS = "object"
"""What a box without a category is called."""
_BEST = ("zebra", "giraffe", "elephant", "sheep", "cow", "horse", "donut", "pizza", "bus", "umbrella")
"""People mostly call these by their category's name and their place."""
_STAND_INS = tuple(name for name in dict.fromkeys([*_BEST, *CATEGORIES.values()]) if name != "person")
_COCO_BY_SPELLING = {bare(name): name for name in CATEGORIES.values()}


def spoken_name(category: str | None) -> str:
    """Give the words for a category. One that is only a number has none, so it is `NAMELESS`."""
    words = normalise(category_name(category or ""))
    return words if any(map(str.isalpha, words)) else NAMELESS


def coco_name(category: str) -> str | None:
    """Find COCO's spelling of a category, such as "dining table" for "DiningTable"."""
    return _COCO_BY_SPELLING.get(bare(category))


@cache
def takes_any_category(known: tuple[str, ...]) -> bool:
    """Check whether a model that has the categories `known` has all of COCO's."""
    return set(CATEGORIES.values()) <= set(map(category_name, known))


class StandIns:
    """The categories of one photo as a model is shown them.

    Args:
        known: The model's categories. Unless it `takes_any_category`, nothing is replaced.
        categories: The category of each box.
    """

    def __init__(self, known: Sequence[str], categories: Sequence[str]) -> None:
        names = [category_name(category) for category in categories]
        shown = {name: name for name in names}
        self.unknown: list[str] = []
        """The categories that the model does not know under any spelling."""
        if takes_any_category(tuple(known)):
            known_names = set(map(category_name, known))
            shown = {name: name if name in known_names else coco_name(name) or "" for name in names}
            self.unknown = sorted(name for name in shown if not shown[name])
            free = [name for name in _STAND_INS if name not in shown.values()]
            shown.update(zip(self.unknown, cycle(free or _STAND_INS)))
        self.categories = [shown[name] for name in names]
        """What the model is shown for each box."""
        self.is_unknown = [name in self.unknown for name in names]
        self._words = {spoken_name(name): normalise(shown[name]) for name in shown}

    def translate(self, text: str) -> str:
        """Put the model's names for the categories into a normalised text. A plural keeps its s."""
        if all(ours == theirs for ours, theirs in self._words.items()):
            return text
        longest_first = "|".join(map(re.escape, sorted(self._words, key=len, reverse=True)))
        return re.sub(rf"(?<!\S)(?:{longest_first})(?=s?(?!\S))", lambda match: self._words[match[0]], text)
