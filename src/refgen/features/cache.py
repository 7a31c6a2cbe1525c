"""The feature cache: `DATA/features/<name>/`, with whole images by image and regions by object."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import UNSET, UnsetType

from refgen.data.dataset import Dataset
from refgen.errors import explain_errors, require
from refgen.files import check_schema, digest, read_stored, write_json

FORMAT = 2
MANIFEST = "features.json"
BLOCKS = ("images", "regions")
"""The blocks that every cache has: one row for each image, and one for each object that is referred to."""
OTHERS = "others"
"""The block of the objects that nothing refers to. It is added to a finished cache when something needs it."""
PATCHES = "patches"
"""The block of each image's patch tokens, `[images, grid², channels]`, if the backbone gave any."""
REGION_PATCHES = "region_patches"
"""The block of each referred object's tokens, `[regions, tokens, channels]`, if the backbone gave any."""
PHOTO_GRID = 2
"""How many tokens across the pretrained speaker sees of a whole photo, and so all that a cache need store for it."""
INDEX = np.dtype([("id", "<i8"), ("key", "S16")])
"""One entry per row of a block: the image's or object's id, and the digest of what the backbone saw."""
SUPERSEDED = ".was-"
"""In the name of a cache that was set aside because its photos changed."""

_NAME = re.compile(r"\w[\w.+-]*")


def folder_name(backbone: str) -> str:
    """Name the folder of a cache: a path by its last component, and `owner/model` as `owner--model`.

    `backbone` is a backbone's name or the `--name` of a cache. Only its spelling counts, so that the folder's name
    does not depend on the current folder or on which files exist.
    """
    is_path = backbone.startswith(("/", ".", "~")) or backbone.lower().endswith(".npz")
    name = Path(backbone).name if is_path else backbone.rstrip("/")
    return re.sub(r"[/:@]|\s", "--", name)


def cache_folder(dataset: Dataset, name: str) -> Path:
    """Return the folder of the cache that `name` stands for, whether or not it exists."""
    name = folder_name(name)
    fix = "Use letters, digits and . _ + - only, or give refgen extract such a --name."
    require(_NAME.fullmatch(name), f"'{name}' cannot name a backbone. {fix}")
    return dataset.path / "features" / name


@dataclass(frozen=True)
class Block:
    """The features of one kind of row, such as whole images or regions."""

    index: np.ndarray
    """`[rows]` entries of the type `INDEX`."""
    values: np.ndarray
    """`[rows, width]` or `[rows, tokens, channels]` float16, memory-mapped."""

    def rows_of(self, ids: list[int]) -> np.ndarray:
        """Find the `[ids]` row numbers of images or objects, all of which must be in the block."""
        order = np.argsort(self.index["id"])
        return order[np.searchsorted(self.index["id"], ids, sorter=order)]


def inputs_digest(indexes: Iterable[np.ndarray]) -> str:
    """Hash all that a backbone saw, given the index of each of `BLOCKS`."""
    return digest(*(index.tobytes() for index in indexes))


@dataclass(frozen=True)
class FeatureCache:
    """A finished cache. Its manifest holds each field but `path`."""

    path: Path
    backbone: str
    """The backbone's full name."""
    fingerprint: str
    """The backbone's fingerprint."""
    dataset: str
    """The fingerprint of the data set that it was extracted for."""
    photos: str | None
    """The folder that the photos were read from."""
    weights: str | None
    """The file that the weights were read from, if they are not the published ones."""
    size: int | None = None
    """The side of the squares that the backbone saw, if it was chosen."""
    grid: int | None = None
    """The patch tokens across an image, if that was chosen."""
    dataset_photos: str | UnsetType | None = UNSET
    """The data set's folder of photos at that time, or `UNSET` if the manifest does not say.

    It is not `photos` if `extract` was given another folder.
    """
    commit: str | None = None
    """The commit of the published weights on Hugging Face."""
    index_only: bool = False
    """True if it only identifies the photos, for a speaker that reads them itself."""

    def write_manifest(self) -> None:
        """Store the manifest. Photos inside the data set's folder get a relative path, so that they move with it."""
        content = {name: value for name, value in asdict(self).items() if name != "path" and value is not UNSET}
        dataset_folder = self.path.parents[1].resolve()
        for name in ("photos", "dataset_photos"):
            if content.get(name):
                content[name] = content[name].removeprefix(f"{dataset_folder}/")
        write_json(self.path / MANIFEST, {"format": FORMAT, **content})

    @staticmethod
    def is_finished(path: Path) -> bool:
        """Check whether the folder `path` holds a whole cache. The manifest is the last file to be written."""
        return (path / MANIFEST).is_file()

    @classmethod
    def at(cls, path: Path) -> "FeatureCache":
        """Read the cache in the folder `path`, without checking which data set it belongs to."""
        fix = f"Restore it, or delete {path} and run refgen extract again."
        manifest = read_stored(path / MANIFEST, FORMAT, dict, fix)
        cache = check_schema(manifest | {"path": path}, cls, path / MANIFEST, fix)
        dataset_folder = path.parents[1]
        if cache.photos:
            cache = replace(cache, photos=str((dataset_folder / cache.photos).resolve()))
        if isinstance(cache.dataset_photos, str):
            cache = replace(cache, dataset_photos=str((dataset_folder / cache.dataset_photos).resolve()))
        return cache

    @classmethod
    def open(cls, dataset: Dataset, name: str) -> "FeatureCache":
        """Open a data set's cache by its name. One that is unfinished, or of other annotations, is refused."""
        path = cache_folder(dataset, name)
        finished = sorted(manifest.parent.name for manifest in path.parent.glob(f"*/{MANIFEST}"))
        others = ", ".join(finished) or "none"
        require(
            cls.is_finished(path),
            f"{dataset.path} has no finished '{name}' features (it has: {others}). "
            f"Run: refgen extract {dataset.path} --backbone {name}",
        )
        cache = cls.at(path)
        require(
            cache.dataset == dataset.fingerprint,
            f"{path} was extracted for other annotations. Move it away and run refgen extract again.",
        )
        return cache

    @cached_property
    def inputs(self) -> str:
        """A digest of all that the backbone saw."""
        return inputs_digest(self.block(name).index for name in BLOCKS)

    @property
    def identity(self) -> dict[str, str]:
        """The backbone's fingerprint and the digest of its inputs, which together determine the features."""
        return {"features": self.fingerprint, "inputs": self.inputs}

    @property
    def options(self) -> dict[str, int | None]:
        """The `--size` and `--grid` of the extraction. None is the backbone's default."""
        return {"size": self.size, "grid": self.grid}

    def has(self, name: str) -> bool:
        """Check whether the cache has the block `name`."""
        return (self.path / f"{name}.npy").is_file()

    def block(self, name: str) -> Block:
        """Map the block `name` into memory."""
        # A read-only map counts against no limit on memory. torch warns of such arrays, and nothing writes to them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return Block(self._load(f"{name}.index.npy"), self._load(f"{name}.npy"))

    def _load(self, name: str) -> np.ndarray:
        fix = f"Delete {self.path} and run refgen extract again."
        with explain_errors(f"{self.path / name} is missing or cut short", fix, (OSError, ValueError, EOFError)):
            return np.load(self.path / name, mmap_mode="r")


def superseded(folder: Path) -> list[FeatureCache]:
    """List the caches that stood in `folder` before the photos changed, oldest first."""
    manifests = folder.parent.glob(f"{folder.name}{SUPERSEDED}*/{MANIFEST}")
    return [FeatureCache.at(file.parent) for file in sorted(manifests, key=lambda file: file.stat().st_mtime)]
