"""Says which of a photo's expressions should not be trusted, and why."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from refgen.data.records import group_by
from refgen.inference.describe import Request
from refgen.inference.place_words import is_misnamed
from refgen.inference.stand_ins import coco_name, spoken_name
from refgen.text import gist, normalise

if TYPE_CHECKING:
    from refgen.inference.locate import Locator


def doubts(
    request: Request, texts: Sequence[str], listener: "Locator | None" = None, trained_on: Sequence[str] = ()
) -> list[str | None]:
    """Give a doubt, or None, for the text of each box. Doubts number the boxes from 1.

    Args:
        request: The photo, its boxes and their categories.
        texts: One for each box.
        listener: If there is one, it must pick each text's own box.
        trained_on: The categories that the speaker sees as labels. It has words of its own for those outside COCO.
    """
    texts = [normalise(text) for text in texts]
    categories = request.categories or [""] * len(texts)
    boxes_by_meaning = group_by(range(len(texts)), lambda index: gist(texts[index]))
    own_categories = {spoken_name(name) for name in trained_on if not coco_name(name)}
    picked = list(range(len(texts)))
    if listener and texts and all(texts):
        picked = listener.logits(texts, *request).argmax(1).tolist()

    found: list[str | None] = []
    for index, (text, category) in enumerate(zip(texts, categories, strict=True)):
        twins = [str(other + 1) for other in boxes_by_meaning[gist(text)] if other != index]
        if spoken_name(category) not in own_categories and is_misnamed(text, category):
            found.append(f"this may be no word for '{category}'")
        elif twins:
            found.append(f"cannot tell it from box {' or '.join(twins)}")
        elif picked[index] != index:
            found.append(f"cannot tell it from box {picked[index] + 1}, which the listener picks")
        else:
            found.append(None)
    return found
