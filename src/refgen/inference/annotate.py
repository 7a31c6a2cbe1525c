"""Implements `refgen annotate`, which works through a source of boxes in batches of photos.

Each batch is stored as a part as soon as it is done. The batches do not depend on kills or shards, and so neither do
the results.
"""

import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec
from tqdm import tqdm

from refgen.data.annotated import MANIFEST, AnnotatedBox, Outcome
from refgen.data.bad_rows import BadRows, write_left_out
from refgen.data.boxed_photos import BoxedPhoto, SourceBox
from refgen.data.photos import read_photo
from refgen.data.readers.box_sources import BoxSource
from refgen.data.records import Box
from refgen.errors import require
from refgen.files import atomic_file, digest, is_vacant, read_bytes
from refgen.identity import changed
from refgen.inference.annotation_folder import AnnotationFolder, Manifest
from refgen.inference.annotator import Annotator
from refgen.locks import locked, require_held

log = logging.getLogger(__name__)

_PARTS = "parts"
JOURNALS = Path(_PARTS, "replies")
"""Where in the output a served speaker keeps its replies, until the job is finished."""
_PHOTOS_PER_BATCH = 16
_PIXELS_PER_BATCH = 100_000_000
_BOXES = "boxes"
_PHOTOS = "photos"


class _Found(msgspec.Struct, array_like=True):
    """What became of a box. The detector may have given the box or its category."""

    box: Box
    category: str | None
    outcome: Outcome


class _Part(msgspec.Struct):
    """The results of a batch."""

    photos: str
    """A digest of its photos' files."""
    found: dict[str, list[_Found]]
    """By the photo's name."""
    left_out: list[str]


def check_out(out: Path) -> None:
    """Refuse a folder that holds anything but annotate's own output."""
    require(
        is_vacant(out) or (out / MANIFEST).is_file(),  # In this order, another shard may write it meanwhile.
        f"{out} exists and is no output of refgen annotate. Give --out a new or empty folder.",
    )


@dataclass(frozen=True)
class AnnotationJob:
    """The annotation of a source of boxes into a folder. It can be run again after a kill.

    Args:
        annotator: The models.
        source: The photos and boxes.
        out: A new folder, or one that the same job has worked in.
        bad: Takes the photos that cannot be decoded. What it holds already is listed in the folder.
        formats: Those of `WRITERS` to write, beside any that the folder has.
        speaker: The speaker's name, for the record.
        listener: The listener's name, likewise.
    """

    annotator: Annotator
    source: BoxSource
    out: Path
    bad: BadRows
    formats: Sequence[str] = ()
    speaker: str = ""
    listener: str = ""

    def run(self) -> AnnotationFolder:
        """Annotate all that is missing, and write the outputs."""
        with locked(self.out):
            return self._finish()

    def run_shard(self, shard: int, shards: int) -> AnnotationFolder | None:
        """Annotate one of several shares. The shard that ends last writes the outputs, and returns their folder."""
        require(0 <= shard < shards, f"There is no shard {shard} of {shards}. They count from 0.")
        batches = self._batches()
        with locked(self.out, wait=True):
            folder = self._open_folder()
        if not folder.is_finished:
            self._annotate(list(enumerate(batches))[shard::shards])
        with locked(self.out, wait=True):
            if folder.is_finished or all(self._part_file(index).is_file() for index in range(len(batches))):
                return self._finish()
        return None

    def _finish(self) -> AnnotationFolder:
        """Do the missing batches, and write every output. A finished folder keeps its boxes and their reviews."""
        folder = self._open_folder()
        batches = self._batches()
        if folder.is_finished:
            folder.write_boxes(folder.read())
        else:
            self._annotate(list(enumerate(batches)))
            require_held(self.out)
            left_out = list(self.bad.left_out)
            digests = []
            for part in self._parts(len(batches)):
                left_out += part.left_out
                digests.append(part.photos)
            folder.manifest.identity[_PHOTOS] = digest(*digests)
            folder = AnnotationFolder.create(self.out, folder.manifest)
            write_left_out(self.out, left_out)
            folder.write_boxes(self._boxes(batches))
        if (self.out / _PARTS).exists():
            shutil.rmtree(self.out / _PARTS)
        return folder

    def _open_folder(self) -> AnnotationFolder:
        """Write or update the manifest, and refuse a folder that holds the work of other models, settings or boxes."""
        check_out(self.out)
        identity = self.annotator.identity([boxed.boxes for boxed in self.source.photos])
        identity[_BOXES] = digest(*(digest(msgspec.json.encode(boxed)) for boxed in self.source.photos))
        formats = list(self.formats)
        if (self.out / MANIFEST).is_file():
            earlier = AnnotationFolder(self.out)
            self._require_same(earlier, identity)
            if earlier.is_finished:  # Until then, a batch whose photos have changed is done again.
                self._require_same(earlier, {_PHOTOS: digest(*map(self._photos_digest, self._batches()))})
            formats = earlier.manifest.formats + formats
            identity = earlier.manifest.identity
        manifest = Manifest(
            images=str(self.source.images.resolve()),
            formats=list(dict.fromkeys(formats)),
            speaker=self.speaker,
            listener=self.listener,
            identity=identity,
        )
        return AnnotationFolder.create(self.out, manifest)

    def _require_same(self, folder: AnnotationFolder, identity: dict[str, str]) -> None:
        differences = changed(folder.manifest.identity, identity)
        require(
            not differences,
            f"{self.out} holds the work of another command, which differs in: {', '.join(differences)}. "
            "Give --out a new folder.",
        )

    def _batches(self) -> list[list[BoxedPhoto]]:
        """Cut the photos into batches that fit in memory when they are decoded."""
        batches: list[list[BoxedPhoto]] = []
        pixels = 0
        for boxed in self.source.photos:
            area = boxed.photo.width * boxed.photo.height
            if not batches or len(batches[-1]) == _PHOTOS_PER_BATCH or pixels + area > _PIXELS_PER_BATCH:
                batches.append([])
                pixels = 0
            batches[-1].append(boxed)
            pixels += area
        return batches

    def _annotate(self, numbered: Sequence[tuple[int, list[BoxedPhoto]]]) -> None:
        """Write the part of each of these batches, unless it is there."""
        missing = [(index, batch) for index, batch in numbered if not self._is_done(index, batch)]
        total = sum(len(batch) for _, batch in numbered)
        done = total - sum(len(batch) for _, batch in missing)
        if done and missing:
            log.info("Resuming: %d of %d photos are done.", done, total)
        with tqdm(desc="Annotating", total=total, initial=done, unit=" photos", delay=2) as progress:
            for index, batch in missing:
                part = self._annotate_batch(batch)
                with atomic_file(self._part_file(index)) as file:
                    file.write(msgspec.json.encode(part))
                progress.update(len(batch))

    def _is_done(self, index: int, batch: Sequence[BoxedPhoto]) -> bool:
        if not self._part_file(index).is_file():
            return False
        try:
            part = self._part(index)
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning("%s is damaged, so its photos are annotated again.", self._part_file(index))
            return False
        return part.photos == self._photos_digest(batch) and (self.bad.skip or not part.left_out)

    def _annotate_batch(self, batch: Sequence[BoxedPhoto]) -> _Part:
        photos_digest = self._photos_digest(batch)
        bad = BadRows(self.bad.skip, self.bad.option, self.bad.command)
        with ThreadPoolExecutor() as pool:
            decodings = [pool.submit(read_photo, self.source.images / boxed.photo.file_name) for boxed in batch]
        names, images, boxes = [], [], []
        for boxed, decoding in zip(batch, decodings, strict=True):
            for image in bad.read_all([decoding], Future.result, some_are_good=True):
                names.append(boxed.photo.file_name)
                images.append(image)
                boxes.append(self.annotator.complete(image, boxed.boxes))

        found = {}
        for name, photo_boxes, outcomes in zip(names, boxes, self.annotator.annotate(images, boxes), strict=True):
            pairs = zip(photo_boxes, outcomes, strict=True)
            found[name] = [_Found(box.box, box.category, outcome) for box, outcome in pairs]
            if not photo_boxes:
                bad.left_out.append(f"The detector finds no object in {self.source.images / name}.")
        return _Part(photos_digest, found, bad.left_out)

    def _photos_digest(self, batch: Sequence[BoxedPhoto]) -> str:
        return digest(*(digest(read_bytes(self.source.images / boxed.photo.file_name)) for boxed in batch))

    def _part_file(self, index: int) -> Path:
        return self.out / _PARTS / f"{index // 1000}" / f"{index}.json"

    def _part(self, index: int) -> _Part:
        return msgspec.json.decode(read_bytes(self._part_file(index)), type=_Part)

    def _parts(self, batches: int) -> Iterator[_Part]:
        return map(self._part, range(batches))

    def _boxes(self, batches: Sequence[Sequence[BoxedPhoto]]) -> Iterator[AnnotatedBox]:
        """Join the parts with the source. Boxes and categories that have no id are numbered as they come."""
        ann_ids = count(1)
        category_ids = _CategoryIds(box for boxed in self.source.photos for box in boxed.boxes or ())
        for batch, part in zip(batches, self._parts(len(batches)), strict=True):
            for boxed in batch:
                found = part.found.get(boxed.photo.file_name, [])
                given = boxed.boxes or [SourceBox(one.box) for one in found]
                for box, one in zip(given, found, strict=False):  # A photo that was left out has no results.
                    yield AnnotatedBox(
                        image=boxed.photo.file_name,
                        box=box.box,
                        category=one.category,
                        expression=None,
                        probability=None,
                        kept=False,
                        ann_id=next(ann_ids) if box.ann_id is None else box.ann_id,
                        image_id=boxed.photo.id,
                        image_width=boxed.photo.width,
                        image_height=boxed.photo.height,
                        category_id=category_ids.of(one.category) if box.category_id is None else box.category_id,
                        split=box.split or boxed.split,
                        iscrowd=box.crowd,
                        ids=box.ids,
                        segmentation=box.mask,
                    ).with_outcome(one.outcome)


class _CategoryIds:
    """Gives a category the id that some of the source's boxes have for it, or else the next free one."""

    def __init__(self, boxes: Iterable[SourceBox]) -> None:
        self._ids = {box.category: box.category_id for box in boxes if box.category_id is not None}
        self._free_ids = count(max(self._ids.values(), default=0) + 1)

    def of(self, category: str | None) -> int | None:
        if category is None:
            return None
        if category not in self._ids:
            self._ids[category] = next(self._free_ids)
        return self._ids[category]
