"""The official RefCOCO archives: `instances.json` beside `refs(<scheme>).p`, zipped or unpacked."""

import logging
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from refgen.data.fields import Row
from refgen.data.plain_pickle import load_plain, mend_utf8
from refgen.data.records import Annotations, Photo, Referent, Region
from refgen.errors import RefgenError, first_line, require
from refgen.files import parse_json, read_bytes
from refgen.text import normalise

log = logging.getLogger(__name__)

_REFS = re.compile(r"refs\((\w+)\)\.p")
_SPLIT_NAME = re.compile(r"[\w+-]+")  # it becomes part of a file name
_INSTANCES = "instances.json"


def read_refer(source: Path, split_by: str | None = None) -> Annotations:
    """Read an archive. `split_by` picks among several refs files; the default is UNC's split."""
    (refs_name, refs), (instances_name, instances) = _read_pair(source, split_by)
    coco = Row(parse_json(instances, instances_name), instances_name)
    photos = [_photo(row) for row in coco.rows("images")]
    _require_distinct((photo.id for photo in photos), f"{instances_name}: image id")
    image_ids = {photo.id for photo in photos}
    categories = {row.integer("id"): row.text("name") for row in coco.rows("categories")}
    regions = [_region(row, image_ids, categories) for row in coco.rows("annotations")]
    _require_distinct((region.id for region in regions), f"{instances_name}: annotation id")
    referents = _referents(Row({"refs": load_plain(refs, refs_name)}, refs_name), regions)
    return Annotations.of(photos, regions, referents, categories)


def _read_pair(source: Path, split_by: str | None) -> list[tuple[str, bytes]]:
    require(source.exists(), f"{source} does not exist. Give a RefCOCO archive, its folder, or the word toy.")
    if source.is_dir():
        found = [*source.glob("*.*"), *source.glob("*/*.*")]
        names = _choose([path.relative_to(source).as_posix() for path in found], source, split_by)
        return [(str(source / name), read_bytes(source / name)) for name in names]
    try:
        with zipfile.ZipFile(source) as archive:
            names = _choose(archive.namelist(), source, split_by)
            return [(f"{source}: {name}", archive.read(name)) for name in names]
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise RefgenError(
            f"{source} is not a whole zip archive ({first_line(error)}). "
            f"Copy it again, or give the folder that holds {_INSTANCES} and refs(unc).p."
        ) from error


def _choose(names: list[str], source: Path, split_by: str | None) -> tuple[str, str]:
    """The names of the refs file and of the instances file beside it."""
    refs = {path: match[1] for path in map(PurePosixPath, names) if (match := _REFS.fullmatch(path.name))}
    require(refs, f"{source} holds no refs(unc).p or similar file. Give a RefCOCO archive or its folder.")
    folders = sorted({str(path.parent) for path in refs})
    require(len(folders) == 1, f"{source} holds several data sets ({', '.join(folders)}). Give one of them.")
    schemes = {scheme: path for path, scheme in refs.items()}
    chosen = split_by or (next(iter(schemes)) if len(schemes) == 1 else "unc")
    require(
        chosen in schemes,
        f"{source} has no refs({chosen}).p. Choose with --split-by: {', '.join(sorted(schemes))}.",
    )
    instances = str(schemes[chosen].with_name(_INSTANCES))
    require(instances in names, f"{source} has no {instances} beside its refs file. Copy the archive again.")
    return str(schemes[chosen]), instances


def _require_distinct(ids: Iterable[int], what: str) -> None:
    for value, count in Counter(ids).most_common(1):
        require(count == 1, f"{what} {value} is used {count} times. Give each row its own id.")


def _photo(row: Row) -> Photo:
    for side in ("width", "height"):
        if row.integer(side) < 1:
            raise row.wrong(side, "at least 1")
    return Photo(row.integer("id"), row.text("file_name"), row.integer("width"), row.integer("height"))


def _region(row: Row, image_ids: set[int], categories: dict[int, str]) -> Region:
    image_id = row.integer("image_id")
    if image_id not in image_ids:
        raise row.wrong("image_id", "the id of one of the file's images")
    category = row.integer("category_id") if row.has("category_id") else None
    if category is not None and category not in categories:
        raise row.wrong("category_id", "the id of one of the file's categories")
    return Region(row.integer("id"), image_id, row.box("bbox"), category, bool(row.content.get("iscrowd")))


def _referents(refs: Row, regions: list[Region]) -> list[Referent]:
    image_of = {region.id: region.image_id for region in regions}
    referents, blank = [], []
    for row in refs.rows("refs"):
        ref_id, object_id, split = row.integer("ref_id"), row.integer("ann_id"), row.text("split")
        if object_id not in image_of:
            raise row.wrong("ann_id", f"the id of an annotation in {_INSTANCES}")
        if not _SPLIT_NAME.fullmatch(split):
            raise row.wrong("split", "a name such as train, val or testA")
        texts = [_expression(sentence) for sentence in row.rows("sentences")]
        blank += [ref_id] * texts.count("")
        if not any(texts):
            log.warning("%s: left out ref_id %d, which has no words.", row.place, ref_id)
            continue
        referents.append(Referent(ref_id, object_id, image_of[object_id], split, tuple(filter(None, texts))))
    if blank:
        log.warning("%s: left out %d blank expressions, the first of ref_id %d.", refs.place, len(blank), blank[0])
    require(referents, f"{refs.place} holds no expressions. Check that it is the right file.")
    _require_distinct((referent.ref_id for referent in referents), f"{refs.place}: ref_id")
    return referents


def _expression(sentence: Row) -> str:
    key = "raw" if sentence.has("raw") and not sentence.has("sent") else "sent"
    return normalise(mend_utf8(sentence.text(key)))
