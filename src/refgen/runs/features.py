"""The features that a trained run takes."""

import logging

from refgen.data.dataset import Dataset
from refgen.errors import require
from refgen.features.cache import FeatureCache
from refgen.runs.folder import Run

log = logging.getLogger(__name__)


def cache_for(run: Run, dataset: Dataset) -> FeatureCache:
    """The cache of `dataset` that has the name, and the content, of the one that `run` was trained on."""
    cache, trained_on = FeatureCache.open(dataset, run.config()["data"]["backbone"]), run.record()["fingerprints"]
    require(
        cache.fingerprint == trained_on["features"],
        f"{cache.path} holds other features than {run.path} was trained on. Use the backbone that it was trained on.",
    )
    if dataset.fingerprint != trained_on["dataset"]:
        log.warning(
            "%s was trained on other annotations than %s, and perhaps on its validation or test images.",
            *(run.path, dataset.path),
        )
    return cache
