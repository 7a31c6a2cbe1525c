"""Describes a file of photos and boxes into a format of `bulk_output.py`, and resumes after a kill."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from refgen.data.bad_rows import BadRows
from refgen.data.limits import check_objects
from refgen.data.photos import read_header, read_photo
from refgen.data.readers.queries import Query, read_queries
from refgen.data.records import Box, Photo, group_by
from refgen.decoding.steering import Steering
from refgen.errors import RefgenError, prefix_errors, require
from refgen.files import digest, write_text
from refgen.inference.bulk_output import WRITERS, Results
from refgen.inference.describe import Describer, Request
from refgen.inference.journal import Journal
from refgen.locks import Busy, locked

log = logging.getLogger(__name__)

_PHOTOS_PER_BATCH = 16
_PIXELS_AHEAD = 50_000_000
"""Photos are decoded ahead of their turn only while they have fewer pixels than this together."""

_QueriesByPhoto = Mapping[Photo, Sequence[Query]]


class _Decoding(NamedTuple):
    """A photo that a thread is decoding."""

    photo: Photo
    image: Future[Image.Image]
    pixels: int


def check_output(out: Path | None) -> Path:
    """Refuse an output of an unknown kind, or one that exists. Otherwise return it."""
    if out is None or out.suffix.lower() not in WRITERS:
        raise RefgenError(f"For a file of boxes, give --out a {' or '.join(WRITERS)} file.")
    require(not out.exists(), f"{out} exists. Give --out a new file.")
    return out


def describe_file(
    describer: Describer,
    source: Path,
    images: Path,
    out: Path,
    *,
    best: int,
    beam: int | None,
    steering: Steering,
    box_format: str | None = None,
    orientation: str | None = None,
    fields: Sequence[str] = (),
    skip_bad_rows: bool = False,
) -> int:
    """Write the expressions of each row, in the rows' order, and return the number of rows.

    The boxes of one photo are each other's neighbours. Finished photos go into a journal beside `out`, whose name
    holds a digest of the model and the settings.

    Args:
        describer: The model.
        source: A file with a photo's name and a box in each row.
        images: The folder of the photos.
        out: A new .jsonl or .csv file.
        best: How many expressions to give for a box.
        beam: The beam's width, or None for the default.
        steering: The frequency penalty and pragmatic decoding.
        box_format: What the four numbers of a box are, by default xywh.
        orientation: Whether the boxes refer to the photos upright or as stored.
        fields: The columns that have other names, each as `FIELD=COLUMN`.
        skip_bad_rows: Whether to leave out and list the rows and photos that cannot be used, and not refuse them.
    """
    bad_rows = BadRows(skip_bad_rows, "--skip-bad-rows", "describe")
    queries, photos = read_queries(source, images, box_format, orientation, bad_rows, fields)
    by_photo = _group_by_photo(queries, photos, describer)
    keys = {photo: _journal_key(images, photo, group) for photo, group in by_photo.items()}
    settings = digest(describer.identity, repr((best, beam, steering)))

    with only_writer_of(out):
        journal = Journal(out.with_name(f"{out.name}.{settings}.journal"))
        unfinished = [photo for photo, group in by_photo.items() if len(journal.expressions(keys[photo])) != len(group)]
        for batch in _batches_with_progress(unfinished, len(by_photo)):
            decoded: list[Photo] = []
            requests = _requests(batch, by_photo, images, bad_rows, decoded)
            expressions = describer.describe_photos(requests, best, beam, steering)
            journal.add(dict(zip((keys[photo] for photo in decoded), expressions, strict=True)))

        results = _results(queries, by_photo, keys, journal)
        require(not out.exists(), f"{out} has appeared meanwhile. Move it away, and run this again to finish.")
        list_left_out(out, bad_rows.left_out)
        WRITERS[out.suffix.lower()](out, results)
        journal.delete()
    return len(results)


def _group_by_photo(queries: Sequence[Query], photos: Mapping[str, Photo], describer: Describer) -> _QueriesByPhoto:
    """Group the rows by their photo, and refuse a group that the model cannot take."""
    objects = {_object(query): query for query in queries}  # A box in several rows is not its own neighbour.
    by_photo = group_by(objects.values(), lambda query: photos[query.entry.file_name])
    for group in by_photo.values():
        place = group[0].entry.place
        check_objects(len(group), place)
        with prefix_errors(f"{place} and the other rows of its photo:"):
            describer.check_categories(_categories(group))
    return by_photo


def _object(query: Query) -> tuple[str, Box, str | None]:
    """Make a key that is equal for the rows of one object."""
    return query.entry.file_name, query.entry.box, query.entry.category


def _categories(queries: Sequence[Query]) -> list[str] | None:
    names = [query.entry.category or "" for query in queries]
    return names if any(names) else None


def _journal_key(images: Path, photo: Photo, queries: Sequence[Query]) -> str:
    """Digest all that a photo's expressions depend on, apart from the model and the settings."""
    file = images / photo.file_name
    status = file.stat()
    stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    rows = [(query.entry.box, query.entry.size, query.entry.category) for query in queries]
    return digest(repr((str(file), stamp, photo.upright, rows)))


@contextmanager
def only_writer_of(out: Path) -> Iterator[None]:
    """Lock the output `out`, and refuse it if it exists or another process is writing it."""
    lock = out.with_name(f".{out.name}.lock")
    try:
        with locked(lock):
            require(not out.exists(), f"{out} exists. Give --out a new file.")
            yield
    except Busy as error:
        raise RefgenError(f"Another process is writing {out}. Wait for it, or give --out another file.") from error
    finally:
        with suppress(OSError):  # While another process holds the lock, the folder is not empty and has to stay.
            lock.rmdir()


def _batches_with_progress(unfinished: Sequence[Photo], total: int) -> Iterator[Sequence[Photo]]:
    finished = total - len(unfinished)
    if finished:
        log.info("Resuming: %d of %d photos are done.", finished, total)
    with tqdm(desc="Describing", total=total, initial=finished, unit=" photos", delay=2) as progress:
        for start in range(0, len(unfinished), _PHOTOS_PER_BATCH):
            batch = unfinished[start : start + _PHOTOS_PER_BATCH]
            yield batch
            progress.update(len(batch))


def _requests(
    photos: Sequence[Photo], by_photo: _QueriesByPhoto, images: Path, bad_rows: BadRows, decoded: list[Photo]
) -> Iterator[Request]:
    """Yield a request for each photo that can be decoded, and append that photo to `decoded`."""
    for decoding in _decodings(photos, images, bad_rows):
        for image in bad_rows.read_all([decoding.image], Future.result, some_are_good=True):
            decoded.append(decoding.photo)
            queries = by_photo[decoding.photo]
            yield Request(image, [_scaled_box(query, image) for query in queries], _categories(queries))


def _decodings(photos: Sequence[Photo], images: Path, bad_rows: BadRows) -> Iterator[_Decoding]:
    """Decode photos in threads, and yield them in order. One whose header cannot be read goes to `bad_rows`."""

    def count_pixels(photo: Photo) -> tuple[Photo, int]:
        width, height = read_header(images / photo.file_name).stored_size
        return photo, width * height

    started: deque[_Decoding] = deque()
    with ThreadPoolExecutor() as pool:
        for photo, pixels in bad_rows.read_all(photos, count_pixels, some_are_good=True):
            while started and pixels + sum(decoding.pixels for decoding in started) > _PIXELS_AHEAD:
                yield started.popleft()
            started.append(_Decoding(photo, pool.submit(read_photo, images / photo.file_name, photo.upright), pixels))
        while started:
            yield started.popleft()


def _scaled_box(query: Query, image: Image.Image) -> Box:
    """Scale a box from the size that its row gives to the photo's."""
    x, y, width, height = query.entry.box
    across = image.width / query.entry.size[0]
    down = image.height / query.entry.size[1]
    return x * across, y * down, width * across, height * down


def _results(
    queries: Sequence[Query], by_photo: _QueriesByPhoto, keys: Mapping[Photo, str], journal: Journal
) -> Results:
    """Pair each row with its expressions. The rows of a photo that was left out are dropped."""
    by_object = {}
    for photo, group in by_photo.items():
        for query, expressions in zip(group, journal.expressions(keys[photo]), strict=False):
            by_object[_object(query)] = expressions
    return [(query, by_object[_object(query)]) for query in queries if _object(query) in by_object]


def list_left_out(out: Path, lines: Sequence[str]) -> None:
    """List beside the output `out` the rows and photos that were left out, if any were."""
    if lines:
        file = out.with_name(f"{out.name}.left_out.txt")
        write_text(file, "".join(f"{line}\n" for line in lines))
        log.warning("Left out %d rows or photos. %s lists them. The first: %s", len(lines), file, lines[0])
