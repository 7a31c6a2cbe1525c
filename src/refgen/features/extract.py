"""`refgen extract`: fill a feature cache, alone or in shards, so that a kill loses little."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from refgen.data.dataset import Dataset
from refgen.data.records import Region
from refgen.errors import require
from refgen.features.backbones import Backbone
from refgen.features.cache import BLOCKS, FORMAT, MANIFEST, OTHERS, Block, FeatureCache, cache_folder
from refgen.features.choice import backbone_of, build_backbone
from refgen.features.neighbours import objects_around
from refgen.features.parts import Parts, Views, assemble, compute_parts, missing, plan_parts
from refgen.files import remove_partials, write_json
from refgen.locks import locked, require_held

log = logging.getLogger(__name__)

PHOTOS_PER_PART = 64


def extract(
    dataset: Dataset,
    backbone: str,
    *,
    images: Path | None = None,
    weights: Path | None = None,
    name: str | None = None,
    device: str = "auto",
    all_objects: bool = False,
    wait: bool = False,
) -> FeatureCache:
    """Make the cache `name` (by default the backbone's) unless it is finished already.

    If another process is filling it, that is an error, unless this one is to `wait` for it.
    """
    name = name or backbone
    if FeatureCache.is_finished(cache_folder(dataset, name)):
        cache = _kept(dataset, backbone, name, images, weights, device)
    else:
        cache = fill_cache(dataset, build_backbone(backbone, dataset, images, weights, device), name, wait)
    if all_objects:
        object_blocks(dataset, cache, images=images, weights=weights, device=device)
    return cache


def extract_shard(
    dataset: Dataset,
    backbone: str,
    shard: int,
    shards: int,
    *,
    images: Path | None = None,
    weights: Path | None = None,
    name: str | None = None,
    device: str = "auto",
    all_objects: bool = False,
) -> FeatureCache | None:
    """Do one share of `extract`'s work. The shard that finds all shares done finishes the cache, and returns it."""
    require(0 <= shard < shards, f"There is no shard {shard} of {shards}. They count from 0, as in 0/4 to 3/4.")
    name = name or backbone
    folder = cache_folder(dataset, name)
    if is_extracted(dataset, name, all_objects):
        return _kept(dataset, backbone, name, images, weights, device)
    if FeatureCache.is_finished(folder):
        built = backbone_of(_kept(dataset, backbone, name, images, weights, device), dataset, images, weights, device)
        parts = {}
    else:
        built = build_backbone(backbone, dataset, images, weights, device)
        parts = _referred_parts(dataset, folder, built)
    if all_objects:
        parts |= _other_parts(dataset, folder, built)
    with locked(folder / "parts" / f"shard-{shard}-of-{shards}"):
        compute_parts(dataset, dict(list(parts.items())[shard::shards]), built)
    if missing(parts) and not is_extracted(dataset, name, all_objects):
        return None
    cache = fill_cache(dataset, built, name, wait=True)
    if all_objects:
        _add_others(dataset, cache, built)
    return cache


def is_extracted(dataset: Dataset, name: str, all_objects: bool = False) -> bool:
    if not FeatureCache.is_finished(cache_folder(dataset, name)):
        return False
    return not all_objects or FeatureCache.open(dataset, name).has(OTHERS) or not _unreferred_views(dataset)


def fill_cache(dataset: Dataset, backbone: Backbone, name: str, wait: bool = False) -> FeatureCache:
    folder = cache_folder(dataset, name)
    with locked(folder, wait):
        if not FeatureCache.is_finished(folder):
            remove_partials(folder)
            parts = _referred_parts(dataset, folder, backbone)
            compute_parts(dataset, parts, backbone)
            require_held(folder)
            for block in BLOCKS:
                assemble(list(parts), block, folder, block)
            manifest = {"backbone": backbone.name, "fingerprint": backbone.fingerprint, "dataset": dataset.fingerprint}
            origin = {"photos": _absolute(backbone.folder), "weights": _absolute(backbone.weights)}
            write_json(folder / MANIFEST, {"format": FORMAT, **manifest, **origin})
            _remove_parts(folder, keep=f"{OTHERS}-{backbone.fingerprint}")
    cache = FeatureCache.open(dataset, name)
    require(
        cache.fingerprint == backbone.fingerprint,
        f"Another process has just filled {folder} with other features. Run refgen extract with another --name.",
    )
    return cache


def object_blocks(
    dataset: Dataset,
    cache: FeatureCache,
    *,
    images: Path | None = None,
    weights: Path | None = None,
    device: str = "auto",
) -> list[Block]:
    """The blocks that hold every object of the referents' images. The unreferred ones are extracted if need be."""
    if not cache.has(OTHERS) and _unreferred_views(dataset):
        _add_others(dataset, cache, backbone_of(cache, dataset, images, weights, device))
    return [cache.block(name) for name in ("regions", OTHERS) if name != OTHERS or cache.has(name)]


def _add_others(dataset: Dataset, cache: FeatureCache, backbone: Backbone) -> None:
    with locked(cache.path, wait=True):  # ranks and trials that start together all find them missing
        if not cache.has(OTHERS) and (parts := _other_parts(dataset, cache.path, backbone)):
            count = sum(len(regions) for chunk in parts.values() for _, regions in chunk)
            log.info("Adding the %s objects that nothing refers to, to %s.", f"{count:,}", cache.path)
            remove_partials(cache.path)
            compute_parts(dataset, parts, backbone)
            require_held(cache.path)
            assemble(list(parts), "regions", cache.path, OTHERS)
        _remove_parts(cache.path)


def _remove_parts(folder: Path, keep: str = "") -> None:
    for lot in (folder / "parts").glob("*"):
        if lot.name != keep:
            shutil.rmtree(lot, ignore_errors=True)  # on NFS, a shard that is just ending may hold a file there open
    with suppress(OSError):
        (folder / "parts").rmdir()


def _kept(
    dataset: Dataset, backbone: str, name: str, images: Path | None, weights: Path | None, device: str
) -> FeatureCache:
    """The finished cache, if it is what was asked for."""
    folder = cache_folder(dataset, name)
    cache = FeatureCache.open(dataset, name)
    fix = "For new ones, run refgen extract with another --name."
    same = cache.backbone == backbone
    if same and weights:
        same = build_backbone(backbone, dataset, images, weights, device).fingerprint == cache.fingerprint
    require(same, f"{folder} holds features of {cache.backbone} with other weights. {fix}")
    if cache.weights and not weights:
        log.warning("Keeping %s, which was made with the weights in %s. %s", folder, cache.weights, fix)
    if cache.photos and images and _absolute(images) != cache.photos:
        log.warning("Keeping %s, which was made from the photos in %s. %s", folder, cache.photos, fix)
    return cache


def _absolute(path: Path | None) -> str | None:
    return str(path.resolve()) if path else None


def _referred_parts(dataset: Dataset, folder: Path, backbone: Backbone) -> Parts:
    return plan_parts(_views(dataset), folder / "parts" / backbone.fingerprint, PHOTOS_PER_PART)


def _other_parts(dataset: Dataset, folder: Path, backbone: Backbone) -> Parts:
    lot = folder / "parts" / f"{OTHERS}-{backbone.fingerprint}"
    return plan_parts(_unreferred_views(dataset), lot, PHOTOS_PER_PART)


def _views(dataset: Dataset) -> list[Views]:
    annotations = dataset.annotations
    wanted: dict[int, list[Region | None]] = {}
    for key in sorted({referent.object_id for referent in annotations.referents}):
        region = annotations.regions[key]
        wanted.setdefault(region.image_id, [None]).append(region)
    return [(annotations.photos[key], wanted[key]) for key in sorted(wanted)]


def _unreferred_views(dataset: Dataset) -> list[Views]:
    annotations = dataset.annotations
    referred = {referent.object_id for referent in annotations.referents}
    wanted: dict[int, list[Region | None]] = {}
    for region in objects_around(annotations, annotations.referents):
        if region.id not in referred:
            wanted.setdefault(region.image_id, []).append(region)
    return [(annotations.photos[key], regions) for key, regions in wanted.items()]
