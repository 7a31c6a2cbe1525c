"""Implements `refgen score`, which scores a predictions file and adds a signature that says what is comparable."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from refgen import __version__
from refgen.data.contents import stored_contents
from refgen.data.dataset import Dataset
from refgen.data.matching import match_predictions, predicted_referents
from refgen.data.protocols import EXTENDED, protocol_of, references_per_referent
from refgen.data.records import Predictions, Referent, group_by, split_order
from refgen.data.splits import count_training_photos
from refgen.features.names import LABELS
from refgen.files import digest
from refgen.metrics.diversity import cider_margin, human_diversity, novelty
from refgen.metrics.scores import Scorer, Scores
from refgen.metrics.tokenisers import Tokeniser, tokeniser_of
from refgen.text import normalise

_FOR_EACH_SOURCE = ("referents", "cider", "bleu_1", "meteor", "asl", "vocabulary")


@dataclass(frozen=True)
class SignedScores:
    """Scores, and the signature that says what they were computed from."""

    scores: Scores
    signature: str

    def as_dict(self) -> dict[str, float | str | None]:
        """Return the scores and the signature in one mapping, as they are stored."""
        return {**self.scores, "signature": self.signature}


def score_predictions(
    predictions: Predictions, dataset: Dataset, scorer: Scorer, name: str | Path, *, meteor: bool = True
) -> SignedScores:
    """Compute all text scores and their signature.

    Args:
        predictions: Expressions for some or all referents of one or more splits. Several splits are pooled, and their
            CIDEr gets the interval `cider_low` to `cider_high`.
        dataset: Holds the references. Each source of a joined data set gets its own main scores too.
        scorer: Keeps METEOR's Java process between calls.
        name: What messages call the predictions.
        meteor: False leaves out METEOR, and so needs no Java.
    """
    predictions = match_predictions(predictions, dataset, name)
    referents = predicted_referents(predictions, dataset)
    tokeniser = tokeniser_of(dataset)
    scores = scorer.score(referents, predictions.expressions, meteor=meteor, tokeniser=tokeniser)
    expressions = [normalise(predictions.expressions[referent.ref_id]) for referent in referents]
    if scores["cider"] is not None and len({referent.split for referent in referents}) > 1:
        first_keys = {key: scores[key] for key in ("referents", "cider")}
        scores = first_keys | _cider_interval(referents, predictions, tokeniser) | scores
    scores["cider_margin"] = cider_margin(referents, expressions)
    references = [text for referent in referents for text in referent.references]
    training_references = [text for referent in dataset.splits.get("train", []) for text in referent.references]
    scores |= novelty(expressions, references, training_references)
    scores["human_vocabulary"] = human_diversity(referents)["vocabulary"]
    if dataset.sources:
        for source, source_referents in group_by(referents, dataset.source_of).items():
            source_scores = scorer.score(source_referents, predictions.expressions, meteor=meteor, tokeniser=tokeniser)
            scores |= {f"{source}/{key}": source_scores[key] for key in _FOR_EACH_SOURCE}
    return SignedScores(scores, signature(dataset, referents, predictions.origin))


def _cider_interval(referents: Sequence[Referent], predictions: Predictions, tokeniser: Tokeniser) -> Scores:
    """Bootstrap the 95% interval of CIDEr over the images, on the resamples that `compare` draws by default."""
    from refgen.metrics.resampled import ResampledScorer  # It imports SciPy, which one split does not need.

    scorer = ResampledScorer(referents, meteor=None, tokeniser=tokeniser)
    interval = scorer.score(predictions.expressions, ["cider"])["cider"].interval
    return {"cider_low": interval.low, "cider_high": interval.high}


def signature(dataset: Dataset, referents: Sequence[Referent], origin: dict[str, str]) -> str:
    """Say what scores were computed from, as `key:value` fields with bars between them.

    Args:
        dataset: The data set that holds the references.
        referents: The referents that were scored.
        origin: What the predictions record of how they were made. It is empty for another program's.
    """
    fields = {
        "data": f"{dataset.label}@{dataset.fingerprint}",
        "protocol": _describe_protocol(dataset, referents),
        "split": _describe_splits(dataset, referents),
        "refs": f"{references_per_referent(referents):.2f}",
        "decoding": origin.get("decoding", "unknown"),
        "backbone": _describe_backbone(origin),
    }
    if "photos" in origin:
        fields["photos"] = origin["photos"]
    if "trained_on" in origin:
        fields["trained"] = origin["trained_on"]
    in_training_split = count_training_photos(dataset.annotations, stored_contents(dataset.path), referents)
    not_held_out = origin.get("trained_photos") or in_training_split
    if not_held_out:
        fields["not held out"] = f"{not_held_out} photos"
    fields["refgen"] = __version__
    return "|".join(f"{key}:{value}" for key, value in fields.items())


def _describe_protocol(dataset: Dataset, referents: Sequence[Referent]) -> str:
    """Name the protocol. The extended references need not be the data set's own, so they get a digest."""
    protocol = protocol_of(dataset)
    if protocol != EXTENDED:
        return protocol
    return f"{protocol}@{digest(*(text for referent in referents for text in referent.references))[:8]}"


def _describe_splits(dataset: Dataset, referents: Sequence[Referent]) -> str:
    splits = sorted({referent.split for referent in referents}, key=split_order)
    description = "+".join(splits)
    split_size = sum(len(dataset.split(split)) for split in splits)
    if len(referents) < split_size:
        description += f" ({len(referents)} of {split_size})"
    return description


def _describe_backbone(origin: dict[str, str]) -> str:
    description = origin.get("backbone", "unknown")
    if "labels" in origin:
        description += " (and gold labels)"
    if "backbone_weights" in origin:
        description += f" (weights {origin['backbone_weights']})"
    if description == LABELS and "looks" not in origin:
        description += " (gold labels, no pixels)"
    elif LABELS in description.split("+"):  # Pooled splits may have several backbones.
        description += " (gold labels)"
    if "looks" in origin:
        description += f" and SigLIP's crops ({origin['looks']})"
    return description
