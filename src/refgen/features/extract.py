"""`refgen extract`: fill a feature cache, a few photos at a time, so that a kill loses little."""

import logging
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from refgen.data.dataset import Dataset
from refgen.data.records import Photo, Region
from refgen.errors import RefgenError, require
from refgen.features.backbones import LABELS, THUMBNAIL, Backbone, Labels, Thumbnail
from refgen.features.cache import BLOCKS, FORMAT, INDEX, MANIFEST, OTHERS, Block, FeatureCache, cache_folder
from refgen.features.neighbours import objects_around
from refgen.files import atomic_file, locked, remove_partials, write_json

log = logging.getLogger(__name__)

PHOTOS_PER_PART = 64
_MAX_THREADS = 16

Views = tuple[Photo, list[Region | None]]
"""A photo and what to extract from it: None stands for the whole image."""


def extract(
    dataset: Dataset,
    backbone: str,
    *,
    images: Path | None = None,
    weights: Path | None = None,
    name: str | None = None,
    device: str = "auto",
    all_objects: bool = False,
) -> FeatureCache:
    """Make the cache `name` (by default the backbone's) unless it is finished already."""
    cache = _referred(dataset, backbone, name or backbone, images, weights, device)
    if all_objects:
        object_blocks(dataset, cache, images=images, weights=weights, device=device)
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
    if not cache.has(OTHERS) and (views := _unreferred_views(dataset)):
        backbone = _backbone_of(cache, dataset, images, weights, device)
        with locked(cache.path):
            if not cache.has(OTHERS):
                count = sum(len(regions) for _, regions in views)
                log.info("Adding the %s objects that nothing refers to, to %s.", f"{count:,}", cache.path)
                remove_partials(cache.path)
                _assemble(
                    _extract_parts(dataset, views, backbone, cache.path / "parts" / OTHERS),
                    "regions",
                    cache.path,
                    OTHERS,
                )
                shutil.rmtree(cache.path / "parts")
    return [cache.block(name) for name in ("regions", OTHERS) if name != OTHERS or cache.has(name)]


def _backbone_of(
    cache: FeatureCache, dataset: Dataset, images: Path | None, weights: Path | None, device: str
) -> Backbone:
    """The backbone that filled `cache`, with the photos and weights where they were unless others are given."""
    if not images and cache.photos and Path(cache.photos).is_dir():
        images = Path(cache.photos)
    try:
        stored = Path(cache.weights) if cache.weights else None
        backbone = _backbone(cache.backbone, dataset, images, weights or stored, device)
        require(backbone.fingerprint == cache.fingerprint, "The backbone's weights have changed: give --weights FILE.")
    except RefgenError as error:
        raise RefgenError(
            f"{cache.path} lacks the objects that nothing refers to, which neighbours and listeners need. Add them "
            f"with: refgen extract {dataset.path} --backbone {cache.backbone} --name {cache.path.name} --all-objects. "
            f"{error}"
        ) from error
    return backbone


def _referred(
    dataset: Dataset, backbone: str, name: str, images: Path | None, weights: Path | None, device: str
) -> FeatureCache:
    folder = cache_folder(dataset, name)
    if not FeatureCache.is_finished(folder):
        return fill_cache(dataset, _backbone(backbone, dataset, images, weights, device), name)
    cache = FeatureCache.open(dataset, name)
    fix = "For new ones, run refgen extract with another --name."
    same = cache.backbone == backbone
    if same and weights:
        same = _backbone(backbone, dataset, images, weights, device).fingerprint == cache.fingerprint
    require(same, f"{folder} holds features of {cache.backbone} with other weights. {fix}")
    if cache.weights and not weights:
        log.warning("Keeping %s, which was made with the weights in %s. %s", folder, cache.weights, fix)
    if cache.photos and images and _absolute(images) != cache.photos:
        log.warning("Keeping %s, which was made from the photos in %s. %s", folder, cache.photos, fix)
    return cache


def _absolute(path: Path | None) -> str | None:
    return str(path.resolve()) if path else None


def fill_cache(dataset: Dataset, backbone: Backbone, name: str) -> FeatureCache:
    folder = cache_folder(dataset, name)
    with locked(folder):
        require(not FeatureCache.is_finished(folder), f"Another process has just filled {folder}. Run this again.")
        remove_partials(folder)
        parts = _extract_parts(dataset, _views(dataset), backbone, folder / "parts" / backbone.fingerprint)
        for block in BLOCKS:
            _assemble(parts, block, folder, block)
        manifest = {
            "backbone": backbone.name,
            "fingerprint": backbone.fingerprint,
            "dataset": dataset.fingerprint,
        }
        origin = {"photos": _absolute(backbone.folder), "weights": _absolute(backbone.weights)}
        write_json(folder / MANIFEST, {"format": FORMAT, **manifest, **origin})
        shutil.rmtree(folder / "parts")
    return FeatureCache.open(dataset, name)


def _backbone(name: str, dataset: Dataset, images: Path | None, weights: Path | None, device: str) -> Backbone:
    require(
        not (weights and name in (LABELS, THUMBNAIL)),
        f"The {name} backbone has no weights. Leave out --weights.",
    )
    if name == LABELS:
        return Labels(dataset.annotations)
    folder = images or dataset.images
    if folder is None or not folder.is_dir():
        raise RefgenError(
            f"The backbone {name} needs the photos of {dataset.path}"
            + (f", and {folder} is not a folder. " if folder else ". ")
            + "Give their folder with --images DIR, or use the labels backbone, which needs none."
        )
    if name == THUMBNAIL:
        return Thumbnail(folder)
    from refgen.features.networks import Network  # imports torch

    return Network(name, folder, weights, device)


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


def _known_rows(dataset: Dataset, backbone: Backbone) -> dict[bytes, tuple[np.ndarray, int]]:
    """The rows that this backbone has computed for the data sets that stand beside this one, by key."""
    known: dict[bytes, tuple[np.ndarray, int]] = {}
    for manifest in sorted(dataset.path.absolute().parent.glob(f"*/features/*/{MANIFEST}")):
        try:
            cache = FeatureCache.at(manifest.parent)
            same = cache.fingerprint == backbone.fingerprint
            blocks = [cache.block(name) for name in (*BLOCKS, OTHERS) if same and cache.has(name)]
        except RefgenError as error:
            log.warning("Not reusing %s: %s", manifest.parent, error)
            continue
        for block in blocks:
            known.update((key, (block.values, row)) for row, key in enumerate(block.index["key"].tolist()))
    return known


@dataclass(frozen=True)
class _Loaded:
    """One photo, ready for the backbone. `inputs` has a row for each key that is not known yet."""

    ids: list[int]
    whole: list[bool]
    keys: list[bytes]
    inputs: np.ndarray | None


def _extract_parts(dataset: Dataset, views: list[Views], backbone: Backbone, folder: Path) -> list[Path]:
    starts = range(0, len(views), PHOTOS_PER_PART)
    parts = {folder / f"{start:08d}.npz": views[start : start + PHOTOS_PER_PART] for start in starts}
    pending = {path: chunk for path, chunk in parts.items() if not zipfile.is_zipfile(path)}
    known = _known_rows(dataset, backbone)
    reused = 0
    done = len(views) - sum(map(len, pending.values()))
    with tqdm(desc=backbone.name, total=len(views), initial=done, unit=" photos", mininterval=1) as progress:
        for path, photos in zip(pending, _load_ahead(list(pending.values()), backbone, known), strict=True):
            _write_part(path, photos, backbone, known)
            reused += sum(key in known for photo in photos for key in photo.keys)
            progress.update(len(photos))
    if reused:
        log.info("Copied %s feature rows from the data sets beside %s.", f"{reused:,}", dataset.path)
    return list(parts)


def _load_ahead(
    chunks: Sequence[list[Views]], backbone: Backbone, known: dict[bytes, tuple[np.ndarray, int]]
) -> Iterator[list[_Loaded]]:
    """Decode each photo once, in threads, one chunk ahead of the network."""

    def load(views: Views) -> _Loaded:
        photo, regions = views
        keys = [key.encode() for key in backbone.keys(photo, regions)]
        new = [region for region, key in zip(regions, keys, strict=True) if key not in known]
        ids = [region.id if region else photo.id for region in regions]
        return _Loaded(ids, [region is None for region in regions], keys, backbone.inputs(photo, new) if new else None)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        ahead = pool.map(load, chunks[0] if chunks else [])
        for following in [*chunks[1:], []][: len(chunks)]:
            ready = list(ahead)
            ahead = pool.map(load, following)
            yield ready


def _write_part(
    path: Path, photos: list[_Loaded], backbone: Backbone, known: dict[bytes, tuple[np.ndarray, int]]
) -> None:
    inputs = [photo.inputs for photo in photos if photo.inputs is not None]
    computed = iter(backbone.embed(np.concatenate(inputs)) if inputs else ())
    index = np.array([entry for photo in photos for entry in zip(photo.ids, photo.keys, strict=True)], INDEX)
    rows = [known[key][0][known[key][1]] if key in known else next(computed) for key in index["key"].tolist()]
    values = np.stack(rows)
    require(
        np.abs(values).max() <= np.finfo(np.float16).max,
        f"{backbone.name} gives features that are not finite in float16. Check its weights.",
    )
    values = values.astype(np.float16)
    whole = np.array([flag for photo in photos for flag in photo.whole])
    with atomic_file(path) as file:
        np.savez(
            file,
            images=values[whole],
            images_index=index[whole],
            regions=values[~whole],
            regions_index=index[~whole],
        )


def _assemble(parts: list[Path], block: str, folder: Path, name: str) -> None:
    """Join one block of the parts as `name`, holding one part in memory at a time."""

    def read(path: Path, key: str) -> np.ndarray:
        with np.load(path) as part:
            return part[key]

    index = np.concatenate([read(path, f"{block}_index") for path in parts])
    with atomic_file(folder / f"{name}.index.npy") as file:
        np.save(file, index)
    shape = len(index), read(parts[0], block).shape[1]
    with atomic_file(folder / f"{name}.npy") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": shape})
        for path in parts:
            file.write(read(path, block).tobytes())
