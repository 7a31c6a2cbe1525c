"""Reads COCO's instances file, and knows COCO's categories and photo names."""

import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace

from refgen.data.bad_rows import BadRows
from refgen.data.boxes import convert_boxes, is_in_pixels, report_overhang, require_size
from refgen.data.readers.fields import Row
from refgen.data.readers.masks import read_segmentation, report_unreadable_masks
from refgen.data.records import Annotations, Mask, Photo, Region
from refgen.errors import require

# The names are in order of id, starting at 1. COCO (Lin et al. 2014) leaves ten ids unused.
_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
CATEGORIES = {key: name for key, name in enumerate(_NAMES.split(","), 1) if name}

_PHOTO = re.compile(r"(.*/)?COCO_((?:train|val|test)20[0-9]{2})_([0-9]{12})(?:_([0-9]+))?(?:\.jpg)?", re.IGNORECASE)
_BARE_PHOTO = re.compile(r"(?:.*/)?(0{6}\d{6})\.jpg")


def coco_photo(name: str) -> tuple[str, int] | None:
    """Return the file name and id of a COCO photo, without the suffix that RefCOCO adds for the object."""
    match = _PHOTO.fullmatch(name)
    if not match:
        return None
    folder, release, number, _ = match.groups(default="")
    return f"{folder}COCO_{release.lower()}_{number}.jpg", int(number)


def coco_id(name: str) -> int | None:
    """Return the id that a photo has if it is COCO's, by its name in any year's release. See `is_bare_coco_name`."""
    if match := _BARE_PHOTO.fullmatch(name):
        return int(match[1])
    coco = coco_photo(name)
    return coco[1] if coco else None


def is_bare_coco_name(name: str) -> bool:
    """Check for a name such as 000000000007.jpg. COCO has used these since 2017, but a video's frames have them too."""
    return _BARE_PHOTO.fullmatch(name) is not None


def coco_suffix(name: str) -> str | None:
    """Return the number that RefCOCO adds to a COCO photo's name for the object, if there is one."""
    match = _PHOTO.fullmatch(name)
    return match[4] if match else None


def read_categories(coco: Row) -> dict[int, str]:
    """Read the names of a COCO file's categories, by id."""
    return {row.integer("id"): row.text("name") for row in coco.rows("categories")}


def read_instances(coco: Row, bad: BadRows, box_format: str | None = None) -> Annotations:
    """Read the photos, objects and categories of an instances file. The result has no referents.

    Args:
        coco: The file's content.
        bad: Takes the photos and objects that cannot be used.
        box_format: The one of `BOX_FORMATS` that the user gave, if any.
    """
    photos = bad.read_all(coco.rows("images"), _photo)
    require_distinct((photo.id for photo in photos), f"{coco.place}: image id")
    size_of_photo = {photo.id: photo.size for photo in photos}
    categories = read_categories(coco)

    objects = bad.read_all(coco.rows("annotations"), lambda row: (_region(row, size_of_photo, categories), row))
    regions = [region for region, _ in objects]
    places = [row.place for _, row in objects]
    require_distinct((region.id for region in regions), f"{coco.place}: annotation id")

    image_ids = [region.image_id for region in regions]
    sizes = [size_of_photo[image_id] for image_id in image_ids]
    written_boxes = [region.box for region in regions]
    boxes = convert_boxes(written_boxes, sizes, lambda index: places[index], box_format, photos=image_ids)
    kept = bad.passing(range(len(boxes)), lambda index: require_size(boxes[index], places[index]))
    kept_regions = [regions[index]._replace(box=boxes[index]) for index in kept]
    kept_sizes = [sizes[index] for index in kept]
    report_overhang([region.box for region in kept_regions], kept_sizes, lambda position: places[kept[position]])

    annotations = Annotations.of(photos, kept_regions, [], categories)
    with_rows = zip(kept_regions, (objects[index][1] for index in kept), strict=True)
    return replace(annotations, masks=_read_masks(with_rows, box_format))


def _read_masks(objects: Iterable[tuple[Region, Row]], box_format: str | None) -> dict[int, Mask]:
    masks = {}
    unreadable = []
    for region, row in objects:
        segmentation = read_segmentation(row)
        if not is_in_pixels(box_format):
            segmentation = segmentation.in_pixels(region.box)
        if segmentation.mask:
            masks[region.id] = segmentation.mask
        if segmentation.is_unreadable:
            unreadable.append(row.place)
    report_unreadable_masks(unreadable)
    return masks


def _photo(row: Row) -> Photo:
    return Photo(row.integer("id"), row.file_name("file_name"), *row.size("width", "height"))


def require_distinct(ids: Iterable[int], what: str) -> None:
    """Refuse ids that repeat. `what` names the file and the kind of id, for the message."""
    for value, count in Counter(ids).most_common(1):
        require(count == 1, f"{what} {value} is used {count} times. Give each row its own id.")


def _region(row: Row, image_ids: Container[int], categories: dict[int, str]) -> Region:
    image_id = row.integer("image_id")
    if image_id not in image_ids:
        raise row.wrong("image_id", "the id of one of the file's images")
    category = row.integer("category_id") if row.has("category_id") else None
    if category is not None and category not in categories:
        raise row.wrong("category_id", "the id of one of the file's categories")
    return Region(row.integer("id"), image_id, row.box("bbox"), category, is_crowd(row))


def is_crowd(annotation: Row) -> bool:
    """Check whether an annotation's box is around a crowd of objects."""
    value = annotation.content.get("iscrowd")
    return bool(value) and value != "0"
