"""Whether expressions tell the objects of an image apart, judged without a model."""

from collections.abc import Sequence

from refgen.data.records import Referent


def duplicate_rate(referents: Sequence[Referent], expressions: Sequence[str]) -> float:
    """The share of images in which two objects get the same expression."""
    objects: dict[tuple[int, str], set[int]] = {}
    for referent, expression in zip(referents, expressions, strict=True):
        objects.setdefault((referent.image_id, expression), set()).add(referent.object_id)
    ambiguous = {image_id for (image_id, _), named in objects.items() if len(named) > 1}
    return len(ambiguous) / len({referent.image_id for referent in referents})
