"""The data that a command trains on, and the job that extracts its features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from refgen.config.flags import Overrides
from refgen.config.plugins import load_plugins
from refgen.data.dataset import Dataset
from refgen.data.official import obtain, photos_for
from refgen.features.backbones import DEFAULT_BACKBONE
from refgen.features.cache import PHOTO_GRID, FeatureCache, cache_folder, folder_name, superseded
from refgen.features.choice import fetch_backbone
from refgen.features.extract import extract, extract_shard, is_extracted
from refgen.features.freshness import photos_changed
from refgen.features.names import THUMBNAIL, BackboneName, Kind
from refgen.jobs.job import Job, device_within
from refgen.metrics.scores import Scorer
from refgen.speakers.base import speaker_class
from refgen.speakers.registry import ALIASES, KINDS


def default_backbone(kind: object) -> str | None:
    """Return the backbone that one of refgen's speakers reads by default, if it has one of its own."""
    name = str(kind).lower()
    if name not in KINDS and name not in ALIASES:
        return None
    return speaker_class(name).defaults.get("data.backbone")


@dataclass(frozen=True)
class DataSource:
    """A command's options for its data."""

    data: str
    """A prepared data set, annotations, or a name to download."""
    root: Path
    """Where `data/` and `runs/` go."""
    backbone: str | None = None
    images: Path | None = None
    """The folder of photos."""
    weights: Path | None = None
    """The backbone weights, in place of a download."""
    skip_missing_images: bool = False
    for_pretrained: bool = False
    """Whether the pretrained speaker is to read the features."""

    def for_speaker(self, kind: object) -> "DataSource":
        """Take the backbone that a kind of speaker has as its default, unless one is given."""
        is_pretrained = ALIASES.get(str(kind).lower(), str(kind).lower()) == "pretrained"
        return replace(self, backbone=self.backbone or default_backbone(kind), for_pretrained=is_pretrained)

    def prepare(self, shards: int = 1) -> tuple[Dataset, "Extraction"]:
        """Prepare the data set under `root/data` if need be, and return it with the job that extracts its features.

        Args:
            shards: How many jobs are to share the extraction.
        """
        folder = self.root / "data"
        dataset = obtain(self.data, folder, images=self.images, skip_missing_images=self.skip_missing_images)
        backbone = self.backbone or (THUMBNAIL if dataset.toy else DEFAULT_BACKBONE)
        extraction = Extraction(dataset.path.resolve(), backbone, self.images, self.weights, shards=shards)
        return dataset, replace(extraction, for_pretrained=self.for_pretrained)


@dataclass(frozen=True)
class Extraction(Job):
    """Extracts a data set's features, alone or as one of several shards."""

    parallel = False

    data: Path
    backbone: str
    """A backbone, or the name that `extract --name` has given to features."""
    images: Path | None = None
    weights: Path | None = None
    all_objects: bool = False
    """Whether to extract the objects that nothing refers to as well."""
    shards: int = 1
    """How many jobs share the work."""
    shard: int | None = None
    """Which of those this is. None comes after them all."""
    plugins: tuple[str, ...] = ()
    """The file of the backbone's class, if it is the user's own."""
    device: str = field(default="auto", compare=False)
    for_pretrained: bool = False
    """Whether a new cache is to hold only the grid of patches that the pretrained speaker reads."""

    @property
    def name(self) -> str:
        """The cache's folder, with the objects and the shard that the job is for."""
        name = str(self.data / "features" / folder_name(self.backbone))
        if self.all_objects:
            name += ", all objects"
        if self.shard is not None:
            name += f", shard {self.shard}/{self.shards}"
        return name

    @property
    def needs(self) -> Sequence[Job]:
        """The shards, for the job that comes after them all."""
        if self.shards <= 1 or self.shard is not None:
            return []
        return [replace(self, shard=shard) for shard in range(self.shards)]

    def architecture(self, dataset: Dataset) -> str:
        """Return the backbone's own name, also for features that `extract --name` has named."""
        cache = self._named_cache(dataset)
        return cache.backbone if cache else self.backbone

    def model_name(self, dataset: Dataset) -> str:
        """Name what is loaded: the weights that are given or else the backbone, with the backbone's suffix."""
        backbone = BackboneName.parse(self.architecture(dataset))
        return str(BackboneName.parse(str(self.weights)).with_suffix(backbone.suffix) if self.weights else backbone)

    def fetch(self) -> None:
        """Download the backbone weights and the photos, unless they are given. The first shard does so for all."""
        if self.shard:
            return
        dataset = Dataset.open(self.data)
        backbone = self.architecture(dataset)
        if not self._backbone_weights(dataset):
            fetch_backbone(backbone)
        if BackboneName.parse(backbone).needs_photos and not self.images:
            photos_for(dataset)

    def is_finished(self) -> bool:
        """Check whether the cache is complete and of the present photos. One from other weights is refused."""
        dataset = Dataset.open(self.data)
        if not is_extracted(dataset, self.backbone, self.all_objects):
            return False
        if photos_changed(dataset, FeatureCache.open(dataset, self.backbone), self.images):
            return False
        weights = self._backbone_weights(dataset)
        if weights and not self.weights and not weights.exists():  # Named features outlive their file of weights.
            return True
        if self.shard is None:  # On a complete cache this computes nothing, and only compares the weights.
            extract(dataset, self.architecture(dataset), wait=True, device="cpu", **self._extract_options(dataset))
        return True

    def run(self, scorer: Scorer, devices: Overrides | None = None) -> None:
        """Extract this job's shard, or else all that is missing."""
        dataset = Dataset.open(self.data)
        load_plugins(self.plugins)
        backbone = self.architecture(dataset)
        device = device_within(devices, self.device)
        options = self._extract_options(dataset)
        if self.shard is None:
            extract(dataset, backbone, wait=True, device=device, **options)
        else:
            extract_shard(dataset, backbone, self.shard, self.shards, device=device, **options)

    def _named_cache(self, dataset: Dataset) -> FeatureCache | None:
        """Find the features that `extract --name` has called `backbone`, or the last that were set aside."""
        name = BackboneName.parse(self.backbone)
        if name.kind is Kind.IMPORTED or str(name) != self.backbone:  # It is a path, which `--name` never takes.
            return None
        folder = cache_folder(dataset, self.backbone)
        caches = [FeatureCache.at(folder)] if FeatureCache.is_finished(folder) else superseded(folder)
        if caches and caches[-1].backbone != self.backbone:
            return caches[-1]
        return None

    def _backbone_weights(self, dataset: Dataset) -> Path | None:
        """Return the weights that are given, or else those of named features. None is the published ones."""
        if self.weights:
            return self.weights
        cache = self._named_cache(dataset)
        return Path(cache.weights) if cache and cache.weights else None

    def _extract_options(self, dataset: Dataset) -> dict[str, Any]:
        return {
            "images": self.images,
            "weights": self._backbone_weights(dataset),
            "name": self.backbone,
            "all_objects": self.all_objects,
            "grid": self._new_grid(dataset),
        }

    def _new_grid(self, dataset: Dataset) -> int | None:
        """Choose the grid of a new cache for the pretrained speaker. One that exists, or did, keeps its own."""
        folder = cache_folder(dataset, self.backbone)
        if not self.for_pretrained or FeatureCache.is_finished(folder) or superseded(folder):
            return None
        from refgen.features.hub import reads_photos  # imports timm

        return None if reads_photos(BackboneName.parse(self.backbone), self.weights) else PHOTO_GRID
