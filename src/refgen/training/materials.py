"""The data set and features that a command trains on, made if they are missing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from refgen.data.dataset import MANIFEST, Dataset
from refgen.data.prepare import prepare, source_name
from refgen.features.backbones import DEFAULT_BACKBONE, THUMBNAIL
from refgen.features.cache import FeatureCache, cache_folder
from refgen.features.extract import extract
from refgen.metrics.scores import Scorer
from refgen.training.jobs import Job


def prepared(source: str, root: Path, images: Path | None = None, skip_missing_images: bool = False) -> Dataset:
    """`source` if it is a prepared data set, or else what `prepare` makes of it under `root/data`."""
    if (Path(source) / MANIFEST).is_file():
        return Dataset.open(source)
    out = root / "data" / (source_name(source) + ("-subset" if skip_missing_images else ""))
    return prepare([source], out, images=images, skip_missing_images=skip_missing_images)


@dataclass(frozen=True)
class Extraction(Job):
    """Call `make` to extract here and now, or put it in a trial's `after`."""

    parallel = False

    data: Path
    backbone: str
    """A backbone, or the name that `extract --name` has given to features."""
    images: Path | None = None
    weights: Path | None = None

    @classmethod
    def of(
        cls, dataset: Dataset, backbone: str | None, images: Path | None = None, weights: Path | None = None
    ) -> "Extraction":
        return cls(dataset.path, backbone or (THUMBNAIL if dataset.toy else DEFAULT_BACKBONE), images, weights)

    @property
    def name(self) -> str:
        return str(self.data / "features" / self.backbone)

    @property
    def flags(self) -> list[str]:
        return [f"--data.path={self.data}", f"--data.backbone={self.backbone}"]

    def make(self) -> FeatureCache:
        dataset = Dataset.open(self.data)
        named = cache_folder(dataset, self.backbone)
        architecture = FeatureCache.at(named).backbone if FeatureCache.is_finished(named) else self.backbone
        return extract(dataset, architecture, images=self.images, weights=self.weights, name=self.backbone)

    def is_finished(self) -> bool:
        return FeatureCache.is_finished(Path(self.name)) and bool(self.make())  # which checks the weights

    def run(self, scorer: Scorer, flags: Sequence[str] = ()) -> None:
        self.make()
