"""Reads the official RefCOCO archives, which hold `instances.json` beside `refs(<scheme>).p`, zipped or unpacked.

Of gRefCOCO's `grefs(<scheme>).json`, it keeps the refs that have one target.
"""

import io
import logging
import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from refgen.data.annotated import is_model_labelled
from refgen.data.bad_rows import BadRows
from refgen.data.limits import check_expression, check_unpacked
from refgen.data.readers.coco import read_instances, require_distinct
from refgen.data.readers.fields import Row
from refgen.data.records import Annotations, Referent, Region
from refgen.data.splits import EXPECTED_SPLIT_NAME, SPLIT_NAME
from refgen.errors import RefgenError, explain_errors, require
from refgen.files import parse_json, read_bytes
from refgen.text import normalise

log = logging.getLogger(__name__)

_REFS = re.compile(r"(?:g?refs\((\w+)\)\.p|grefs\((\w+)\)\.json)")
_INSTANCES = "instances.json"


class _File(NamedTuple):
    name: str
    """What messages call it."""
    content: bytes


def is_archive(source: Path) -> bool:
    """Check whether `source` is a zip, or a folder with a refs file."""
    if source.is_dir():
        return any(_REFS.fullmatch(PurePosixPath(name).name) for name in _names_in(source))
    return zipfile.is_zipfile(source) or source.suffix.lower() == ".zip"


def read_refer(
    source: Path, split_by: str | None = None, box_format: str | None = None, bad: BadRows | None = None
) -> Annotations:
    """Read an archive in memory, without unpacking it to disk.

    Args:
        source: The zip file, or the folder that it was unpacked to.
        split_by: Picks among several refs files, such as `umd` for `refs(umd).p`.
        box_format: The user's choice of `BOX_FORMATS`, if any.
        bad: Takes the rows that cannot be used. By default the first is an error.
    """
    bad = bad or BadRows()
    refs, instances = _read_pair(source, split_by)
    instances_row = Row(parse_json(instances.content, instances.name), instances.name)
    coco = read_instances(instances_row, bad, box_format)
    info = instances_row.content.get("info")
    if isinstance(info, dict) and info.get("orientation") == "upright":
        coco = replace(coco, photos={key: photo._replace(upright=True) for key, photo in coco.photos.items()})
    parse_refs = parse_json if refs.name.endswith(".json") else _unpickle
    # As the one field of a row, the list gives each ref a place that messages can name.
    refs_row = Row({"refs": parse_refs(refs.content, refs.name)}, refs.name)
    referents = sorted(_referents(refs_row, coco.regions, bad))
    by_model = [row for row in refs_row.rows("refs") if is_model_labelled(row.content.get("provenance"))]
    return replace(coco, referents=referents, model_labelled=frozenset(row.integer("ref_id") for row in by_model))


def are_upright(archive: Annotations) -> bool:
    """Check whether an archive says that its boxes are on the photos as viewers show them, as `annotate`'s do."""
    return all(photo.upright for photo in archive.photos.values())


def _unpickle(content: bytes, name: str) -> Any:
    """Load only lists, dicts, strings and numbers, so that the pickle cannot run code."""

    # The unpickler in C makes room up to any memo index that it reads, so one damaged byte can fill the memory.
    class PlainUnpickler(pickle._Unpickler):
        dispatch = pickle._Unpickler.dispatch.copy()
        del dispatch[pickle.BYTEARRAY8[0]]  # It would make room for any length.

        def find_class(self, module: str, attribute: str) -> Any:
            raise RefgenError(
                f"{name} asks to load the Python object {module}.{attribute}, which could run code. "
                "A refs file holds plain data only: get it again from a source you trust."
            )

    # A damaged pickle can raise nearly any error.
    with explain_errors(
        f"{name} is not a whole pickle", "If it was cut short, copy it again.", (Exception, MemoryError)
    ):
        # Latin-1 maps each byte of a Python 2 string to one character, so no byte is lost or refused.
        return PlainUnpickler(io.BytesIO(content), encoding="latin-1").load()


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in [*folder.glob("*.*"), *folder.glob("*/*.*")]]


def _read_pair(source: Path, split_by: str | None) -> list[_File]:
    """Read the refs file and the instances file, in that order."""
    if source.is_dir():
        paths = [source / name for name in _choose(_names_in(source), source, split_by)]
        return [_File(str(path), read_bytes(path)) for path in paths]

    fix = f"Copy it again, or give the folder that holds {_INSTANCES} and refs(unc).p."
    # Each decompressor raises its own kinds of error.
    with explain_errors(f"{source} is not a whole zip archive", fix), zipfile.ZipFile(source) as archive:
        members = [archive.getinfo(name) for name in _choose(archive.namelist(), source, split_by)]
        check_unpacked(sum(member.file_size for member in members), str(source))
        files = []
        for member in members:
            with archive.open(member) as file:
                content = file.read(member.file_size + 1)  # The declared size may be false, so it limits the read.
            files.append(_File(f"{source}: {member.filename}", content))
        return files


def _choose(names: list[str], source: Path, split_by: str | None) -> tuple[str, str]:
    """Return the names of the refs file and of the instances file beside it."""
    require("xl/workbook.xml" not in names, f"{source} is an Excel workbook. Save the sheet as CSV.")
    scheme_of_file = {}
    for path in map(PurePosixPath, names):
        if match := _REFS.fullmatch(path.name):
            scheme_of_file[path] = match[1] or match[2]
    require(
        scheme_of_file,
        f"{source} holds no refs(unc).p or similar file. Give a RefCOCO archive, or unpacked files of rows.",
    )
    folders = sorted({str(path.parent) for path in scheme_of_file})
    require(len(folders) == 1, f"{source} holds several data sets ({', '.join(folders)}). Give one of them.")

    file_of_scheme = {scheme: path for path, scheme in scheme_of_file.items()}
    refs = file_of_scheme[_choose_scheme(sorted(file_of_scheme), source, split_by)]
    instances = str(refs.with_name(_INSTANCES))
    require(instances in names, f"{source} has no {instances} beside its refs file. Copy the archive again.")
    return str(refs), instances


def _choose_scheme(schemes: list[str], source: Path, split_by: str | None) -> str:
    """Choose whose splits to read: the user's choice, the only ones, or those that papers usually report."""
    if split_by:
        chosen = split_by
    elif len(schemes) == 1:
        chosen = schemes[0]
    elif "umd" in schemes and "unc" not in schemes:  # RefCOCOg has no UNC split.
        chosen = "umd"
    else:
        chosen = "unc"
    require(chosen in schemes, f"{source} has no refs({chosen}).p. Choose with --split-by: {', '.join(schemes)}.")
    if len(schemes) > 1 and not split_by:
        log.info("Reading refs(%s).p of %s. --split-by chooses among: %s.", chosen, source, ", ".join(schemes))
    return chosen


def _referents(refs: Row, regions: dict[int, Region], bad: BadRows) -> list[Referent]:
    rows = list(refs.rows("refs"))
    unsupported = [row.place for row in rows if not _has_one_target(row)]
    bad.left_out += [f"{place}: refs with several targets or none are not supported." for place in unsupported]

    referents = []
    blank = []  # The ref_id of each expression without words.
    for referent in bad.read_all(filter(_has_one_target, rows), lambda row: _referent(row, regions)):
        for reference in referent.references:
            if not reference:
                blank.append(referent.ref_id)
        if any(referent.references):
            referents.append(referent._replace(references=tuple(filter(None, referent.references))))
        else:
            log.warning("%s: left out ref_id %d, which has no words.", refs.place, referent.ref_id)
    if blank:
        log.warning("%s: left out %d blank expressions, the first of ref_id %d.", refs.place, len(blank), blank[0])
    require(referents, f"{refs.place} holds no expressions. Check that it is the right file.")
    require_distinct((referent.ref_id for referent in referents), f"{refs.place}: ref_id")
    return referents


def _has_one_target(row: Row) -> bool:
    """Check a ref of gRefCOCO (Liu et al. 2023), whose `ann_id` is a list. Any other ref passes."""
    targets = row.content.get("ann_id")
    if not isinstance(targets, list):
        return True
    return len(targets) == 1 and targets != [-1] and not row.content.get("no_target")


def _referent(row: Row, regions: dict[int, Region]) -> Referent:
    targets = row.content.get("ann_id")
    if isinstance(targets, list):
        row = Row(row.content | {"ann_id": targets[0]}, row.place)
    ref_id = row.integer("ref_id")
    object_id = row.integer("ann_id")
    split = row.text("split")
    if object_id not in regions:
        raise row.wrong("ann_id", f"the id of an annotation in {_INSTANCES}")
    if not SPLIT_NAME.fullmatch(split):
        raise row.wrong("split", EXPECTED_SPLIT_NAME)
    texts = tuple(_expression(sentence) for sentence in row.rows("sentences"))
    return Referent(ref_id, object_id, regions[object_id].image_id, split, texts)


def _expression(sentence: Row) -> str:
    key = "raw" if sentence.has("raw") and not sentence.has("sent") else "sent"
    text = check_expression(sentence.text(key), sentence.place)
    return normalise(_as_utf8(text))


def _as_utf8(text: str) -> str:
    """Decode a Python 2 string again, which holds UTF-8 bytes that were unpickled as Latin-1. Other text stays."""
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        return text
