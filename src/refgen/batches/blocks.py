"""The names of the feature blocks that a speaker can ask for. docs/reference/features.md gives their shapes."""

from collections.abc import Iterable

BASIC = ("region", "image", "location")
"""The blocks that every speaker is given."""
NEIGHBOURS = ("visual_difference", "location_difference", "location_rank")
"""Comparisons of the target with the other objects of its category."""
LABELS = ("region_label", "image_labels", "object_labels")
"""Gold categories, with one column for each."""
OBJECTS = ("objects", "object_locations", "object_labels", "object_mask")
"""One token for each of up to `speaker.max_objects` other objects of the photo."""
PATCH_TOKENS = ("patches", "region_patches")
"""The tokens of the photo and of the target. Only some backbones give them."""
TOKENS = (*OBJECTS, *PATCH_TOKENS)
"""The blocks that are not one vector for each referent."""
ALL = tuple(dict.fromkeys((*BASIC, *NEIGHBOURS, *LABELS, *TOKENS)))
PHOTO = "photo"
PHOTO_FRAME = "photo_frame"
PIXELS = (PHOTO, PHOTO_FRAME)
"""The photo itself and the target's place on it, which the general speaker takes in place of features."""

FROM_BACKBONE = ("region", "image", "visual_difference", "objects", *PATCH_TOKENS)
"""The blocks whose meaning depends on the backbone."""
FROM_ALL_OBJECTS = ("visual_difference", *LABELS, *OBJECTS)
"""The blocks that come from `ObjectTables`, which needs the features of the objects that nothing refers to."""
AS_LABELS = {"region": "region_label", "image": "image_labels", "objects": "object_labels"}
"""What the blocks of the labels backbone hold."""


def has_labels(names: Iterable[str]) -> bool:
    """Check whether any of these blocks holds the objects' gold categories."""
    return any(name in LABELS for name in names)
