"""Groups referents by the share of the photo that their boxes cover."""

from bisect import bisect_right

from refgen.data.records import UNKNOWN_SIZE, Annotations, Referent

SIZE_GROUPS = ("under 5%", "5–10%", "10–20%", "over 20%")
_SIZE_LIMITS = (0.05, 0.1, 0.2)


def size_group(annotations: Annotations, referent: Referent) -> str | None:
    """Name the referent's group among `SIZE_GROUPS`, or None if the size of its photo is unknown."""
    photo = annotations.photos[referent.image_id]
    if photo.size == UNKNOWN_SIZE:
        return None
    _, _, width, height = annotations.regions[referent.object_id].box
    share = width * height / (photo.width * photo.height)
    return SIZE_GROUPS[bisect_right(_SIZE_LIMITS, share)]
