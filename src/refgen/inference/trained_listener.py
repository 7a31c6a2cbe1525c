"""Sets a listener of any kind up to judge or rerank the expressions for a data set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from refgen.batches import blocks
from refgen.data.dataset import Dataset
from refgen.data.records import Predictions, Referent
from refgen.data.scenes import ExampleSource
from refgen.features.cache import FeatureCache
from refgen.features.extract import is_extracted
from refgen.features.freshness import current_photos, photos_seen
from refgen.features.hardware import choose_device
from refgen.inference.other_data import update_features
from refgen.listeners import accuracy
from refgen.listeners.base import ListenerScorer
from refgen.metrics.scores import Scores
from refgen.metrics.signed import SignedScores, signature
from refgen.runs.checkpoint import Model
from refgen.runs.listeners import OpenedListener, Part, open_listener, part_names
from refgen.runs.model_listener import ModelListener
from refgen.runs.train_overlap import count_trained_photos, warn_of_trained_photos
from refgen.runs.training_data import is_own_data
from refgen.text import normalise

log = logging.getLogger(__name__)

REFERENCES = "references"
"""What stands in the place of a decoder's name where a listener is scored on the references."""


@dataclass(frozen=True)
class TrainedListener:
    """A listener that judges or reranks: a run's, an export's, a pretrained model, a user's class or a sum."""

    name: str
    opened: OpenedListener

    @classmethod
    def open(cls, path: str | Path, device: str = "auto") -> "TrainedListener":
        """Load the listener that `path` names onto `device`, as `open_listener` does."""
        return cls(str(path), open_listener(path, choose_device(device)))

    @property
    def model(self) -> Model:
        """The model of a listener that refgen trained."""
        (part,) = self.opened.models
        return part.model

    def features(self, dataset: Dataset) -> FeatureCache | None:
        """Open the features that a run's or an export's listener sees, if it needs any."""
        (part,) = self.opened.models
        return _fresh_features(part, dataset)

    def scorer(self, dataset: Dataset, referents: Sequence[Referent]) -> ListenerScorer:
        """Set the listener up to choose among all objects in the referents' photos."""
        for part in self.opened.models:
            if part.run and not is_own_data(part.run, dataset):
                warn_of_trained_photos(part.run, dataset, referents)
            _fresh_features(part, dataset)
        return ListenerScorer(self.opened.for_referents(dataset, referents), ExampleSource(dataset, referents))

    def is_dependent(self, predictions: Predictions) -> bool:
        """Check whether this listener, or one that it descends from, is, trained or reranked the speaker."""
        lineage = set(self.opened.identity)
        for part in self.opened.models:
            lineage.update(part.model.listener_lineage)
        shaped_the_speaker = [predictions.origin.get("weights"), *predictions.origin.get("listeners", "").split()]
        return not lineage.isdisjoint(shaped_the_speaker)

    def judge(self, signed: SignedScores, predictions: Predictions, dataset: Dataset) -> SignedScores:
        """Add this listener's accuracy on the predictions to the scores and the signature of `signed`."""
        texts = predictions.expressions
        referents = [referent for referent in dataset.annotations.referents if referent.ref_id in texts]
        fields = self.signature_fields(dataset, referents, predictions.origin.get("photos"))
        if self.is_dependent(predictions):
            fields += " (not independent)"
            log.warning(
                "The listener %s also trained or reranked this speaker, so the accuracy is too optimistic. "
                "Judge with a separate run of scene-listener or listener.",
                self.name,
            )
        scores = self.accuracies(dataset, referents, [normalise(texts[referent.ref_id]) for referent in referents])
        return SignedScores(signed.scores | scores, signed.signature + fields)

    def hits(self, dataset: Dataset, referents: Sequence[Referent], expressions: Sequence[str]) -> list[float]:
        """Return, for each referent, the listener's hit on its expression, as `accuracy.hits` defines it."""
        texts = [[normalise(text)] for text in expressions]
        return accuracy.hits(self.scorer(dataset, referents), texts)[:, 0].tolist()

    def accuracies(self, dataset: Dataset, referents: Sequence[Referent], expressions: Sequence[str] = ()) -> Scores:
        """Compute the accuracy of any `expressions`, of the references and of chance, overall and by distractors."""
        for part in self.opened.models:
            part.warn_of_long_texts(expressions)
        return accuracy.accuracies(self.scorer(dataset, referents), expressions)

    def trained_on(self, dataset: Dataset, referents: Sequence[Referent]) -> str | None:
        """Say how many of the referents' photos the listener was trained on, or `unknown`. None means none."""
        runs = [part.run for part in self.opened.models if part.run]
        count = max((count_trained_photos(run, dataset, referents) for run in runs), default=0)
        if count:
            return f"{count} photos"
        return "unknown" if len(runs) < len(self.opened.parts) else None

    def signature_alone(self, dataset: Dataset, referents: Sequence[Referent]) -> str:
        """Write the signature of its accuracy on the references, in which no speaker has a part."""
        backbones = [
            part.model.backbone if isinstance(part, ModelListener) else name
            for part, name in zip(self.opened.parts, part_names(self.name), strict=True)
        ]
        origin = {"decoding": REFERENCES, "backbone": "+".join(dict.fromkeys(backbones))}
        if any(blocks.has_labels(part.model.speaker.widths) for part in self.opened.models):
            origin["labels"] = "gold"
        return signature(dataset, referents, origin) + self.signature_fields(dataset, referents)

    def signature_fields(self, dataset: Dataset, referents: Sequence[Referent], named_photos: str | None = None) -> str:
        """Write the fields that this listener adds to a signature, which may have `named_photos` already."""
        fields = ""
        seen = {_photos_seen(part, dataset, referents) for part in self.opened.parts}
        photos = "+".join(sorted(filter(None, seen)))
        if photos and photos != named_photos:
            fields += f"|judged on photos:{photos}"
        if trained_on := self.trained_on(dataset, referents):
            fields += f"|listener trained on:{trained_on}"
        return f"{fields}|listener:{self.opened.fingerprint}"


def _fresh_features(part: ModelListener, dataset: Dataset) -> FeatureCache | None:
    """Open the features that a model sees, if any. A run's are extracted again if the photos have changed."""
    if not part.needs_features:
        return None
    if part.run and is_extracted(dataset, part.run.config()["data"]["backbone"]):
        device = next(part.model.speaker.parameters()).device
        update_features(part.run, part.model, dataset, str(device))
    return part.features(dataset)


def _photos_seen(part: Part, dataset: Dataset, referents: Sequence[Referent]) -> str | None:
    """Identify the photos that a listener is shown of the referents, if it sees any."""
    if not isinstance(part, ModelListener):
        return "+".join(sorted(current_photos(dataset, referents)))
    cache = _fresh_features(part, dataset)
    return photos_seen(cache, referents) if cache else None
