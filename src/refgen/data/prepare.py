"""`refgen prepare`: annotations in, a data set folder out."""

import logging
from collections.abc import Sequence
from pathlib import Path

from refgen.data.dataset import MANIFEST, Dataset, serialise, write_dataset
from refgen.data.records import Annotations
from refgen.data.refer import read_refer
from refgen.data.toy import draw_scenes, toy_annotations
from refgen.errors import require
from refgen.files import atomic_folder, digest, is_vacant

log = logging.getLogger(__name__)

TOY = "toy"


def source_name(source: str) -> str:
    return source if source == TOY else Path(source).resolve().name.removesuffix(".zip")


def prepare(
    sources: Sequence[str],
    out: Path,
    *,
    images: Path | None = None,
    skip_missing_images: bool = False,
    split_by: str | None = None,
) -> Dataset:
    """Write a data set to `out`. If the same annotations are there already, they stay."""
    require(
        len(sources) == 1,
        f"A RefCOCO archive is a whole data set, and {len(sources)} were given. Prepare each into its own folder.",
    )
    require(images or not skip_missing_images, "--skip-missing-images needs --images DIR.")
    source, toy = sources[0], sources[0] == TOY
    require(not (toy and images), "The toy scenes draw their own images. Leave out --images.")
    annotations = toy_annotations() if toy else read_refer(Path(source), split_by)
    name, photos = source_name(source), len(annotations.photos)
    if images:
        annotations = _with_photos(annotations, images, skip_missing_images)
        name += "-subset" if len(annotations.photos) < photos else ""
    serialised = serialise(annotations)
    stored_images = "images" if toy else str(images.resolve()) if images else None

    if (out / MANIFEST).is_file():
        existing = Dataset.open(out)
        require(
            existing.fingerprint == digest(serialised),
            f"{out} holds other annotations, which runs may depend on. Prepare into a new folder.",
        )
        if images and existing.images != images.resolve():
            write_dataset(out, serialised, name=existing.name, toy=toy, images=stored_images)
    else:
        require(is_vacant(out), f"{out} exists and is not a data set. Prepare into a new or empty folder.")
        with atomic_folder(out) as folder:
            if toy:
                draw_scenes(annotations, folder / "images")
            write_dataset(folder, serialised, name=name, toy=toy, images=stored_images)
    return Dataset.open(out)


def _with_photos(annotations: Annotations, images: Path, skip_missing: bool) -> Annotations:
    require(images.is_dir(), f"--images {images} is not a folder. Give the folder that holds the photos.")
    photos = annotations.photos.values()
    missing = [photo for photo in photos if not (images / photo.file_name).is_file()]
    if not missing:
        return annotations
    kept = annotations.on_images(annotations.photos.keys() - {photo.id for photo in missing})
    require(
        kept.referents,
        f"{images} has none of the photos, such as {missing[0].file_name}. Give the folder that holds them.",
    )
    require(
        skip_missing,
        f"{images} lacks {len(missing):,} of {len(photos):,} photos, such as {missing[0].file_name}. "
        "Add them, or leave their objects out with --skip-missing-images.",
    )
    log.warning(
        "Left out %s missing photos and their %s referents. Scores on this subset are not comparable "
        "with scores on the whole data set.",
        f"{len(missing):,}",
        f"{len(annotations.referents) - len(kept.referents):,}",
    )
    return kept
