"""The features that a trained run takes."""

from refgen.data.dataset import Dataset
from refgen.errors import require
from refgen.features.cache import FeatureCache
from refgen.runs.folder import Run


def cache_for(run: Run, dataset: Dataset) -> FeatureCache:
    """The cache of `dataset` that has the name, and the content, of the one that `run` was trained on."""
    cache = FeatureCache.open(dataset, run.config()["data"]["backbone"])
    require(
        cache.fingerprint == run.record()["fingerprints"]["features"],
        f"{cache.path} holds other features than {run.path} was trained on. Use the backbone that it was trained on.",
    )
    return cache
