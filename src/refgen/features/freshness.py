"""Notices that photos have changed since their features were extracted, and sets such features aside."""

import logging
import shlex
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import UNSET

from refgen.data.dataset import Dataset
from refgen.data.pooling import PHOTOS_SEPARATOR
from refgen.data.records import Referent, group_by, split_order
from refgen.errors import require
from refgen.features.cache import MANIFEST, SUPERSEDED, FeatureCache, cache_folder, inputs_digest
from refgen.features.photo_keys import block_indexes, read_photo_keys
from refgen.files import digest
from refgen.identity import changed
from refgen.locks import locked

log = logging.getLogger(__name__)


def photo_folder(dataset: Dataset, cache: FeatureCache) -> Path | None:
    """Find the folder of the photos that a cache has to match, if its backbone reads any.

    That is the folder that it was extracted from, until `prepare` gives the data set another.
    """
    if not cache.photos:
        return None
    if dataset.images and dataset.images.is_dir() and _has_new_folder(dataset, cache):
        return dataset.images
    return Path(cache.photos)


def _has_new_folder(dataset: Dataset, cache: FeatureCache) -> bool:
    """Check whether `prepare` is known to have changed the data set's folder of photos since the extraction."""
    assert dataset.images
    current_folder = str(dataset.images.resolve())
    if cache.dataset_photos is not UNSET:
        return current_folder != cache.dataset_photos
    # A cache that does not say is older than every change that the data set has recorded.
    return bool(dataset.earlier_images) and current_folder != str(dataset.earlier_images[0].resolve())


def _cached_keys(cache: FeatureCache) -> dict[int, str]:
    """Map each image's id to the key of the photo that the backbone saw."""
    return {image_id: key.decode() for image_id, key in cache.block("images").index.tolist()}


def photos_changed(dataset: Dataset, cache: FeatureCache, images: Path | None = None) -> bool:
    """Check whether any photo differs from what the backbone saw. A missing photo does not.

    The photos are read from `images`, or else from the cache's `photo_folder`.
    """
    folder = photo_folder(dataset, cache)
    if folder is None:
        return False
    current_keys = read_photo_keys(dataset, images or folder)
    return bool(changed(_cached_keys(cache), current_keys))


def extract_command(dataset: Dataset, cache: FeatureCache) -> str:
    """Spell the command that brings a cache up to date."""
    words = ["refgen", "extract", str(dataset.path), "--backbone", cache.backbone, "--name", cache.path.name]
    if cache.weights:
        words += ["--weights", cache.weights]
    return shlex.join(words)


def require_fresh(dataset: Dataset, cache: FeatureCache) -> None:
    """Refuse a cache whose photos have changed."""
    require(
        not photos_changed(dataset, cache),
        f"{cache.path} holds features of other photos than {photo_folder(dataset, cache)} has now. "
        f"Run: {extract_command(dataset, cache)}",
    )


def current_inputs(dataset: Dataset, name: str) -> str | None:
    """Compute the `inputs` that the features `name` have once they are up to date, without extracting them.

    Returns None if their backbone reads no photos, or if neither they nor all the photos are at hand.
    """
    if not FeatureCache.is_finished(cache_folder(dataset, name)):
        keys = _all_keys(dataset)
        return inputs_digest(block_indexes(dataset, keys)) if keys else None
    cache = FeatureCache.open(dataset, name)
    folder = photo_folder(dataset, cache)
    if folder is None:
        return None
    cached_keys = _cached_keys(cache)
    current_keys = read_photo_keys(dataset, folder)
    if not changed(cached_keys, current_keys):
        return cache.inputs
    return inputs_digest(block_indexes(dataset, cached_keys | current_keys))


def _all_keys(dataset: Dataset) -> dict[int, str] | None:
    """Read the keys of the photos in the data set's own folder. Returns None if any is missing."""
    keys = read_photo_keys(dataset, dataset.images) if dataset.images else {}
    is_complete = all(referent.image_id in keys for referent in dataset.annotations.referents)
    return keys if is_complete else None


def photos_digest(keys: dict[int, str], referents: Iterable[Referent]) -> str:
    """Hash each split's photos apart, so that the digest of several splits follows from theirs."""
    by_split = group_by(referents, lambda referent: referent.split)
    digests = []
    for split in sorted(by_split, key=split_order):
        image_ids = sorted({referent.image_id for referent in by_split[split]})
        digests.append(digest(*(keys[image_id] for image_id in image_ids)))
    return PHOTOS_SEPARATOR.join(digests)


def photos_seen(cache: FeatureCache, referents: Iterable[Referent]) -> str | None:
    """Hash the referents' photos as a cache's backbone saw them. It is the same for each backbone that sees pixels."""
    return photos_digest(_cached_keys(cache), referents) if cache.photos else None


def photos_in_folder(dataset: Dataset, referents: Iterable[Referent]) -> str:
    """Hash the referents' photos as `photos_seen` does, but as the data set's folder holds them now."""
    assert dataset.images
    return photos_digest(read_photo_keys(dataset, dataset.images), referents)


def current_photos(dataset: Dataset, referents: Sequence[Referent]) -> set[str]:
    """List the values of `photos_seen` that hold now: in the data set's folder, and in those given to `extract`."""
    versions = [_all_keys(dataset)]
    for manifest in (dataset.path / "features").glob(f"*/{MANIFEST}"):
        if SUPERSEDED in manifest.parent.name:
            continue
        cache = FeatureCache.at(manifest.parent)
        folder = photo_folder(dataset, cache)
        if folder and cache.dataset == dataset.fingerprint:
            versions.append(_cached_keys(cache) | read_photo_keys(dataset, folder))
    return {photos_digest(keys, referents) for keys in versions if keys}


def set_aside(cache: FeatureCache) -> None:
    """Rename an outdated cache. The next extraction copies its unchanged rows."""
    aside = cache.path.with_name(f"{cache.path.name}{SUPERSEDED}{cache.inputs[:8]}")
    with locked(cache.path.parent, wait=True):
        if not FeatureCache.is_finished(cache.path) or FeatureCache.at(cache.path).inputs != cache.inputs:
            return  # Another process has set it aside already.
        log.warning("The photos have changed since %s was extracted. It is now %s.", cache.path, aside.name)
        if aside.exists():  # The features of these very photos were set aside before.
            shutil.rmtree(cache.path)
        else:
            cache.path.rename(aside)
