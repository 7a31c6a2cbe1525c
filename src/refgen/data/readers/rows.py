"""Combines files of rows into one set of annotations, giving each row its split, its photo's size and an xywh box."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from refgen.data.annotated import EXPRESSIONS, MANIFEST
from refgen.data.bad_rows import BadRows
from refgen.data.boxes import convert_boxes, is_in_pixels, report_overhang, require_usable, unit_of
from refgen.data.orientation import orient_photos
from refgen.data.photos import is_file
from refgen.data.readers.assemble import assemble
from refgen.data.readers.coco import coco_photo, read_instances
from refgen.data.readers.entries import FIELDS, Entry
from refgen.data.readers.field_map import FieldMap
from refgen.data.readers.fields import Row
from refgen.data.readers.listings import Listing, read_listing
from refgen.data.readers.masks import report_unreadable_masks
from refgen.data.records import UNKNOWN_SIZE, Annotations, Photo, group_by
from refgen.data.splits import EXPECTED_SPLIT_NAME, SPLIT_NAME, split_in_name, usual_spelling
from refgen.data.wording import require_spaces
from refgen.errors import RefgenError, require

log = logging.getLogger(__name__)

SUFFIXES = (".parquet", ".json", ".jsonl", ".csv", ".tsv")


def read_rows(
    sources: list[Path],
    images: Path | None = None,
    split: str | None = None,
    box_format: str | None = None,
    bad: BadRows | None = None,
    bad_photos: BadRows | None = None,
    default_split: str | None = None,
    orientation: str | None = None,
    fields: Sequence[str] = (),
) -> Annotations:
    """Read files of rows into one set of annotations.

    Args:
        sources: Files, or folders of files. One may be COCO's instances file, which adds the unreferred objects.
        images: The folder of the photos, which gives the sizes that the rows lack.
        split: The split of the rows that have none. Without it, they get the one in their file's name.
        box_format: The user's choice of `BOX_FORMATS`, if any.
        bad: Takes the rows that cannot be used. By default the first is an error.
        bad_photos: Likewise takes the photos that have no size and cannot be opened.
        default_split: The split of the rows that get none in any other way.
        orientation: The user's choice of `ORIENTATIONS`, if any.
        fields: The values of `--field`, such as `bbox=obj_box`.
    """
    require(split is None or SPLIT_NAME.fullmatch(split), f"--split is '{split}'. It should be {EXPECTED_SPLIT_NAME}.")
    bad = bad or BadRows()
    listings, instances_file = _read_files(sources, bad, fields)
    instances = read_instances(instances_file, bad) if instances_file else None

    entries = [entry for listing in listings for entry in listing.entries]
    if split and all(entry.split for entry in entries):
        log.warning("Every row has its own split, so --split %s is not used.", split)
    report_unreadable_masks([entry.place for entry in entries if entry.segmentation.is_unreadable])

    _unify_accents(entries)
    if instances_file and instances:
        by_name = {photo.file_name: photo for photo in instances.photos.values()}
        entries = bad.passing(entries, lambda entry: _identify_photo(entry, by_name, instances, instances_file.place))
    if images:
        _find_files(entries, images)
    if all(listing.is_upright for listing in listings):
        orientation = orientation or "upright"
    entries, photos = _with_sizes(entries, images, orientation, bad_photos or BadRows())

    for listing in listings:
        listing.keep(entries)
        _assign_splits(listing, split, default_split)
        # With --images, only a missing photo has no size. `prepare` names it or leaves it out.
        _convert_entries([entry for entry in listing.entries if not images or entry.size != UNKNOWN_SIZE], box_format)
        require_spaces([text for entry in listing.entries for text in entry.expressions], listing.path)

    annotations = assemble(_with_usable_boxes(entries, bad), listings, instances, bad)
    by_model = [entry.ref_id for listing in listings for entry in listing.entries if entry.model_labelled]
    annotations = replace(
        _oriented_like(annotations, photos),
        model_labelled=frozenset(ref_id for ref_id in by_model if ref_id is not None),
    )
    if not images:
        _report_unknown_sizes(annotations)
    return annotations


def locate(
    entries: list[Entry], images: Path, box_format: str | None, orientation: str | None, bad: BadRows
) -> tuple[list[Entry], dict[str, Photo]]:
    """Find each entry's photo in `images`, and convert its box to xywh in pixels.

    Returns the entries that can be used, and their photos by name. The other arguments are as for `read_rows`.
    """

    def check_photo(entry: Entry) -> None:
        require(is_file(images / entry.file_name), f"{entry.place}: {images} has no {entry.file_name}. Check --images.")

    _find_files(entries, images)
    entries, photos = _with_sizes(bad.passing(entries, check_photo), images, orientation, bad)
    _convert_entries(entries, box_format)
    return _with_usable_boxes(entries, bad), photos


def _read_files(sources: list[Path], bad: BadRows, fields: Sequence[str]) -> tuple[list[Listing], Row | None]:
    """Read the files that hold expressions, and the content of the instances file if there is one."""
    paths = [path for source in sources for path in _files(source)]
    paths.sort(key=lambda path: (path.name, path))
    require(len({path.resolve() for path in paths}) == len(paths), "A file was given twice. Give each once.")

    field_map = FieldMap(fields, FIELDS)
    documents = [read_listing(path, bad, field_map) for path in paths]
    listings = [document for document in documents if isinstance(document, Listing)]
    instances_files = [document for document in documents if not isinstance(document, Listing)]
    if not listings:
        first_annotation = next(instances_files[0].rows("annotations"), Row({}, ""))
        raise RefgenError(
            f"{paths[0]} holds objects but no expressions that refgen knows of: its first annotation has "
            f"{first_annotation.list_fields()}. If one of those is the text, add --field expression=NAME. "
            "Otherwise give the file with files of rows, or its folder with refs(unc).p."
        )
    require(
        len(instances_files) < 2,
        f"{' and '.join(file.place for file in instances_files)} are instances files. Give only one.",
    )
    return listings, instances_files[0] if instances_files else None


def _unify_accents(entries: list[Entry]) -> None:
    """Give each photo's name one spelling. Unicode has two forms of an accented letter, and macOS uses the rarer."""
    spellings: dict[str, str] = {}
    for entry in entries:
        entry.file_name = spellings.setdefault(_composed(entry.file_name), entry.file_name)


def _report_unknown_sizes(annotations: Annotations) -> None:
    count = sum(photo.size == UNKNOWN_SIZE for photo in annotations.photos.values())
    if count:
        log.warning(
            "%d photos have no size, so this data set can be scored against but not trained on. "
            "For that, add --images DIR, or image_width and image_height.",
            count,
        )


def _with_usable_boxes(entries: list[Entry], bad: BadRows) -> list[Entry]:
    usable = bad.passing(entries, lambda entry: require_usable(entry.box, entry.size, entry.place))
    boxes = [entry.box for entry in usable]
    sizes = [entry.size for entry in usable]
    report_overhang(boxes, sizes, lambda index: usable[index].place)
    return usable


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    if (source / MANIFEST).is_file():
        return [source / EXPRESSIONS]
    paths = [*source.iterdir(), *source.glob("data/*.parquet")]  # Hugging Face keeps its files in data/.
    files = sorted(path for path in paths if path.suffix.lower() in SUFFIXES and not path.name.startswith("."))
    require(files, f"{source} holds no refs(unc).p and no files of rows ({', '.join(SUFFIXES)}). Check the path.")
    log.info("Reading %s from %s.", ", ".join(path.name for path in files), source)
    return files


def _identify_photo(entry: Entry, by_name: dict[str, Photo], instances: Annotations, name: str) -> None:
    photo = by_name.get(entry.file_name)
    if photo is None and entry.image_id is not None:
        photo = instances.photos.get(entry.image_id)
    if photo is None:
        raise RefgenError(f"{entry.place}: {entry.file_name} is not in {name}. Give the instances file that has it.")
    entry.file_name = photo.file_name
    entry.image_id = photo.id
    if entry.size == UNKNOWN_SIZE:
        entry.size = photo.size


def _find_files(entries: list[Entry], images: Path) -> None:
    """Correct photo names that lack their extension, are only a COCO id, or use an accent's other Unicode form."""
    names = {entry.file_name for entry in entries}
    lost_names = {name for name in names if not is_file(images / name)}
    files_by_spelling = _files_by_spelling(images, {PurePosixPath(name).parent for name in lost_names})
    for entry in entries:
        if entry.file_name not in lost_names:
            continue
        spelling = _composed(str(PurePosixPath(entry.file_name)))
        files = sorted(files_by_spelling.get(spelling, [entry.file_name]))
        require(len(files) == 1, f"{entry.place}: {entry.file_name} could be {' or '.join(files)}. Name it in full.")
        entry.file_name = files[0]


def _files_by_spelling(images: Path, folders: set[PurePosixPath]) -> dict[str, set[str]]:
    """Map each way in which a row may name a file in these sub-folders of `images` to the files that it may mean."""
    files: dict[str, set[str]] = {}
    for folder in folders:
        for path in _listed(images, folder):
            names = [path.name, path.stem]
            if coco := coco_photo(path.name):
                names.append(str(coco[1]))
            for name in names:
                files.setdefault(_composed(str(path.with_name(name))), set()).add(str(path))
    return files


def _listed(images: Path, folder: PurePosixPath) -> list[PurePosixPath]:
    """List what a sub-folder of `images` holds, whichever Unicode form its name has on disk."""
    places = [folder]
    if folder.name and not os.path.isdir(images / folder):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        places = [path for path in _listed(images, folder.parent) if _composed(path.name) == _composed(folder.name)]
    return [place / path.name for place in places for path in (images / place).glob("*")]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _with_sizes(
    entries: list[Entry], images: Path | None, orientation: str | None, bad_photos: BadRows
) -> tuple[list[Entry], dict[str, Photo]]:
    """Give each entry its photo's size, from any row on that photo or else from the file. Also returns the photos."""
    annotated_sizes = {entry.file_name: entry.size for entry in entries if entry.size != UNKNOWN_SIZE}
    names = dict.fromkeys(entry.file_name for entry in entries)
    unoriented = [Photo(0, name, *annotated_sizes.get(name, UNKNOWN_SIZE)) for name in names]
    photos = {photo.file_name: photo for photo in orient_photos(unoriented, images, orientation, bad_photos)}
    entries = [entry for entry in entries if entry.file_name in photos]
    for entry in entries:
        if entry.size in (UNKNOWN_SIZE, annotated_sizes.get(entry.file_name)):
            entry.size = photos[entry.file_name].size
    return entries, photos


def _oriented_like(annotations: Annotations, by_name: dict[str, Photo]) -> Annotations:
    """Give the annotations' photos the orientation of those in `by_name`, and the size that goes with it."""
    photos = {}
    for photo in annotations.photos.values():
        oriented = by_name.get(photo.file_name, photo)
        if oriented.size == (photo.height, photo.width):
            photos[photo.id] = oriented._replace(id=photo.id)
        else:
            photos[photo.id] = photo._replace(upright=oriented.upright)
    return replace(annotations, photos=photos)


def _assign_splits(listing: Listing, split: str | None, default: str | None) -> None:
    unsplit = [entry for entry in listing.entries if not entry.split]
    if not unsplit:
        return
    name = usual_spelling(split) if split else split_in_name(listing.path, unsplit[0].place, default)
    if len(unsplit) < len(listing.entries):
        log.warning("%s has no split (%d rows have none). They go to %s.", unsplit[0].place, len(unsplit), name)
    for entry in unsplit:
        entry.split = name


def _convert_entries(entries: list[Entry], box_format: str | None) -> None:
    """Convert the boxes to xywh. If the file names its layout, `box_format` can only give their unit."""
    for layout, group in group_by(entries, lambda entry: entry.layout).items():
        places = [entry.place for entry in group]
        converted = convert_boxes(
            boxes=[entry.box for entry in group],
            sizes=[entry.size for entry in group],
            place=places.__getitem__,
            told=layout + unit_of(box_format) if layout and box_format else box_format,
            usual=layout or "xywh",
            photos=[entry.file_name for entry in group],
        )
        for entry, box in zip(group, converted, strict=True):
            entry.box = box
            if not is_in_pixels(box_format):
                entry.segmentation = entry.segmentation.in_pixels(box)
