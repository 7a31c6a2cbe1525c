"""Rules for English that tell an expression's noun, its place and its looks apart, and reword it."""

from itertools import pairwise

from refgen.data.readers.coco import CATEGORIES
from refgen.inference.stand_ins import NAMELESS, coco_name, spoken_name
from refgen.metrics.error_rules import category_nouns, names_another

# These word lists are model-labelled.
_PLACES = frozenset(
    {
        "left", "right", "top", "bottom", "middle", "center", "centre", "front", "back", "upper", "lower", "leftmost",
        "rightmost", "closest", "nearest", "farthest", "furthest", "foreground", "background", "big", "bigger",
        "biggest", "large", "larger", "largest", "small", "smaller", "smallest",
    }
)  # fmt: skip
_QUALIFIERS = frozenset(
    {"far", "very", "most", "second", "third", "fourth", "2nd", "3rd", "4th", "corner", "side", "row", "us", "camera"}
)
"""These say nothing without a place."""
_LINKS = frozenset({"on", "in", "at", "to", "from"})
_ARTICLES = frozenset({"the", "a", "an"})
_ALL_BUT_NOUNS = _PLACES | _QUALIFIERS | _LINKS | _ARTICLES
_COCO_NOUNS = category_nouns(CATEGORIES)
_COCO_IDS = {name: category_id for category_id, name in CATEGORIES.items()}
_NOUNS = frozenset({*_COCO_NOUNS, *(name.split()[0] for name in CATEGORIES.values()), "one"})


def is_misnamed(text: str, category: str | None) -> bool:
    """Check whether a normalised text may call an object something that it is not.

    refgen knows the everyday words for COCO's categories, and finds a text that opens with those of another. For any
    other category, the text has to hold the last word of its name.
    """
    name = spoken_name(category)
    words = text.split()
    if name == NAMELESS or name.split()[-1] in words:
        return False
    known_name = coco_name(name)
    return names_another(words, _COCO_IDS[known_name], _COCO_NOUNS) if known_name else True


def has_no_noun(text: str) -> bool:
    """Check whether a normalised text gives a place and nothing else, as "top left" does."""
    return _ALL_BUT_NOUNS.issuperset(text.split())


def without_place(text: str) -> str:
    """Drop a normalised text's words of place and size, as "big guy in blue on the left" becomes "guy in blue".

    A landmark goes too, as in "man in front of white car".
    """
    words = text.split()
    kept: list[str] = []
    for index, (word, following) in enumerate(pairwise([*words, ""])):
        is_garment = word == "top" and index > 0 and words[index - 1] not in _NOUNS | _ALL_BUT_NOUNS
        is_thing = (is_garment and following not in _PLACES) or (word == "camera" and "to" not in words[:index])
        if is_thing or word not in _PLACES | _QUALIFIERS:
            if kept or word != "of":  # "back of chair"
                kept.append(word)
            continue
        while kept and kept[-1] in _LINKS | _ARTICLES:
            kept.pop()
        if kept and following == "of":
            break
    return " ".join(kept)


def by_place(text: str, name: str) -> str | None:
    """Call an object `name` in a text that gives only its place or size, as "guy on left" becomes "person on left".

    A text without a noun gains the name. One that says anything else, such as a colour or a part, gives None.

    Args:
        text: A normalised expression.
        name: The normalised name of the object's category.
    """
    words = text.split()
    name_words = name.split()
    positions = [index for index, word in enumerate(words) if word in name_words or word not in _ALL_BUT_NOUNS]
    if not words or any(words[index] not in _NOUNS and words[index] not in name_words for index in positions):
        return None
    if positions:
        before, after = words[: positions[0]], words[positions[-1] + 1 :]
    elif _LINKS.isdisjoint(words):
        before, after = words, []
    else:
        before, after = [], words[1:] if words[0] in _ARTICLES else words

    names_one_thing = len(before) + len(positions) + len(after) == len(words) or not positions
    rest = [word for word in before + after if word not in _ARTICLES]
    is_placed = not rest or not _PLACES.isdisjoint(rest)
    is_finished = not after or after[-1] not in _LINKS | _ARTICLES
    is_part = after in (["top"], ["back"], ["front"], ["bottom"])  # "table top"
    if is_part or not (names_one_thing and is_placed and is_finished and _LINKS.isdisjoint(before)):
        return None
    return " ".join([*(word for word in before if word not in _ARTICLES), name, *after])
