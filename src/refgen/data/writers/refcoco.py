"""Writes annotated boxes in the layout of RefCOCO's archives: `instances.json` beside `refs(unc).p`."""

import pickle
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from pycocotools import mask as coco_mask

from refgen.data.annotated import DEFAULT_SPLIT, MODEL_LABELLED, AnnotatedBox
from refgen.data.run_lengths import compressed
from refgen.files import atomic_file
from refgen.text import normalise

_INFO = {
    "description": f"Referring expressions from refgen annotate. They are {MODEL_LABELLED}.",
    "provenance": MODEL_LABELLED,
    "orientation": "upright",
}
_NO_CATEGORY = -1
"""The `refer` library looks up every object's category, so those that have none share one without a name."""


def write_refcoco(folder: Path, boxes: Iterable[AnnotatedBox]) -> None:
    """Write every box as an object, and each kept one as a ref whose `ref_id` is its `ann_id`."""
    images = {}
    categories = {}
    refs = []
    sentence_ids = count()
    with atomic_file(folder / "instances.json") as file:
        file.write(b'{"annotations":[')  # Masks are large, so the objects are written one at a time.
        for index, box in enumerate(boxes):
            file.write(b",\n" if index else b"\n")
            file.write(msgspec.json.encode(_annotation(box)))
            images[box.image_id] = _image(box)
            categories[_category_id(box)] = box.category or ""
            if box.kept:
                refs.append(_ref(box, [next(sentence_ids) for _ in box.expressions]))
        tables = {
            "images": list(images.values()),
            "categories": [{"id": key, "name": name} for key, name in sorted(categories.items())],
            "info": _INFO,
        }
        file.write(b"\n]," + msgspec.json.encode(tables).removeprefix(b"{") + b"\n")
    with atomic_file(folder / "refs(unc).p") as file:
        pickle.dump(refs, file, protocol=2)


def _category_id(box: AnnotatedBox) -> int:
    return _NO_CATEGORY if box.category_id is None else box.category_id


def _image(box: AnnotatedBox) -> dict[str, Any]:
    return {"id": box.image_id, "file_name": box.image, "width": box.image_width, "height": box.image_height}


def _annotation(box: AnnotatedBox) -> dict[str, Any]:
    return {
        "id": box.ann_id,
        "image_id": box.image_id,
        "category_id": _category_id(box),
        "bbox": box.box,
        "area": _area(box),
        "iscrowd": int(box.iscrowd),
        "segmentation": box.segmentation or [],
    }


def _area(box: AnnotatedBox) -> float:
    """Give the mask's area, as COCO does, or the box's if there is no mask."""
    encoded = box.segmentation and compressed(box.segmentation, (box.image_width, box.image_height))
    _, _, width, height = box.box
    return float(coco_mask.area(encoded)) if encoded else width * height


def _ref(box: AnnotatedBox, sentence_ids: list[int]) -> dict[str, Any]:
    sentences = []
    for sentence_id, expression in zip(sentence_ids, box.expressions, strict=True):
        words = normalise(expression.text)
        sentences.append({"sent_id": sentence_id, "raw": expression.text, "sent": words, "tokens": words.split()})
    return {
        "ref_id": box.ann_id,
        "ann_id": box.ann_id,
        "image_id": box.image_id,
        "category_id": _category_id(box),
        "file_name": box.image,
        "split": box.split or DEFAULT_SPLIT,
        "sent_ids": sentence_ids,
        "sentences": sentences,
        "provenance": box.provenance,
    }
