"""Decodes the expressions of a split, and notes what they came from."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from tqdm import tqdm

from refgen.batches import blocks
from refgen.batches.batch import Batch
from refgen.batches.split import SplitTensors, encode_references
from refgen.batches.tokenizer import spell
from refgen.batches.tokens import continues
from refgen.data.dataset import Dataset
from refgen.data.records import Predictions, Referent, group_by
from refgen.data.scenes import ExampleSource
from refgen.decoding import MinimumBayesRisk, Search
from refgen.decoding.steering import Unroll
from refgen.errors import require
from refgen.features.cache import FeatureCache
from refgen.features.extract import extract_unreferred
from refgen.features.freshness import photos_in_folder, photos_seen
from refgen.features.hardware import keep_freed_memory, limit_threads
from refgen.features.names import LABELS
from refgen.inference.box_beam import BoxBeam, search_beams
from refgen.inference.decoders import Decoding
from refgen.inference.looks import Looks, checkable
from refgen.inference.trained_listener import TrainedListener
from refgen.listeners.reranking import require_rerankable, rerank
from refgen.metrics.scores import Scorer
from refgen.rewards import Context
from refgen.runs.checkpoint import Model
from refgen.runs.split_steering import steer_on_split

log = logging.getLogger(__name__)

_QUIET_SECONDS = 20


@torch.no_grad()
def predict(
    model: Model,
    dataset: Dataset,
    split: str,
    cache: FeatureCache,
    decoding: Decoding,
    scorer: Scorer,
    device: torch.device,
    listeners: Sequence[str] = (),
) -> Predictions:
    """Decode a split. The predictions' origin names the decoder, the inputs, the weights and the listeners.

    Args:
        model: The model, which is moved to `device`.
        dataset: The data set.
        split: The split's name.
        cache: The model's features of the split.
        decoding: The decoder.
        scorer: Lends its METEOR process to the reward of minimum Bayes risk.
        device: Where to decode.
        listeners: The identities of the listeners that have shaped the model's weights.
    """
    reranker = TrainedListener.open(decoding.rerank, str(device)) if decoding.rerank else None
    if reranker and reranker.opened.fingerprint == model.fingerprint:
        model.require_listener(reranker.name)
    require(
        dataset.images or not decoding.looks,
        f"--looks needs the photos, and {dataset.path} does not know where they are. Prepare it with --images DIR.",
    )
    looks = Looks(str(device)) if decoding.looks else None
    tensors = _load_split(model, dataset, split, cache)
    referents = tensors.referents
    decoder = _build_decoder(decoding, model, dataset, scorer, device)
    unroll = steer_on_split(decoding.steering, model, dataset, referents, cache)
    keep_freed_memory()
    limit_threads()
    model.speaker.to(device)
    torch.manual_seed(decoding.seed or 0)
    batch_size = max(1, model.speaker.sequences_per_batch // (decoding.sequences * decoding.steering.cost))
    batches = _batches(tensors, batch_size, split, device)

    decoder_name = decoding.name
    if reranker:
        require_rerankable(referents)
        candidates = [beam.perplexities for beam in _beams(model, decoding.sequences, unroll, batches)]
        expressions = rerank(referents, candidates, reranker.scorer(dataset, referents))
        listeners = [*listeners, *reranker.opened.identity]
        if reranker.opened.fingerprint != model.fingerprint:
            decoder_name += f"-{reranker.opened.fingerprint[:6]}"
    elif looks:
        expressions = _choose_by_looks(looks, dataset, referents, _beams(model, decoding.sequences, unroll, batches))
    else:
        expressions = _decode(model, decoder, unroll, batches)

    origin = {
        "decoding": decoder_name,
        **model_inputs(model, cache, referents),
        "dataset": dataset.fingerprint,
        "weights": model.fingerprint,
    }
    if looks:
        origin["looks"] = looks.identity
        if "photos" not in origin:
            origin["photos"] = photos_in_folder(dataset, referents)
        if model.backbone != LABELS:  # The categories choose the nouns and the typical crops.
            origin["labels"] = "gold"
    if listeners:
        origin["listeners"] = " ".join(dict.fromkeys(listeners))
    return Predictions({referent.ref_id: text for referent, text in zip(referents, expressions, strict=True)}, origin)


def model_inputs(model: Model, cache: FeatureCache | None, referents: Sequence[Referent]) -> dict[str, str]:
    """Name what a model sees of the referents, for the signature."""
    inputs = {"backbone": model.backbone}
    if blocks.has_labels(model.speaker.widths):
        inputs["labels"] = "gold"
    if cache and cache.weights:
        inputs["backbone_weights"] = cache.fingerprint
    if cache and (photos := photos_seen(cache, referents)):
        inputs["photos"] = photos
    return inputs


def _load_split(model: Model, dataset: Dataset, split: str, cache: FeatureCache) -> SplitTensors:
    config = model.speaker.config
    widths = model.speaker.widths
    if widths.keys() & set(blocks.FROM_ALL_OBJECTS):
        extract_unreferred(dataset, cache)
    return SplitTensors.load(
        dataset, split, cache, model.vocabulary, config.max_length, widths, config.max_objects, model.tokenizer
    )


def _build_decoder(
    decoding: Decoding, model: Model, dataset: Dataset, scorer: Scorer, device: torch.device
) -> Search | MinimumBayesRisk:
    decoder = decoding.build()
    if isinstance(decoder, MinimumBayesRisk):
        lexicon, references = encode_references(dataset.split("train"), model.vocabulary)
        decoder.prepare(Context.of(model.tokenizer, lexicon, references, scorer.meteor))
        decoder.reward.to(device)
    return decoder


def _batches(tensors: SplitTensors, size: int, split: str, device: torch.device) -> Iterator[Batch]:
    total = math.ceil(len(tensors) / size)
    for batch in tqdm(tensors.batches(size), desc=split, total=total, delay=_QUIET_SECONDS, mininterval=5):
        yield batch.to(device)


def _beams(model: Model, width: int, unroll: Unroll, batches: Iterable[Batch]) -> list[BoxBeam]:
    beams = []
    for batch in batches:
        beams += search_beams(unroll(batch.features, batch.rows), width, width, model.tokenizer)
    return beams


def _choose_by_looks(
    looks: Looks, dataset: Dataset, referents: Sequence[Referent], beams: Sequence[BoxBeam]
) -> list[str]:
    """Choose each referent's text on its own, as `Looks` scores its beam."""
    source = ExampleSource(dataset, referents)
    rows_by_photo = group_by(range(len(referents)), lambda row: referents[row].image_id)
    chosen = {}
    for rows in tqdm(rows_by_photo.values(), "Looking", unit=" photos", delay=_QUIET_SECONDS, mininterval=5):
        examples = source.take(rows)
        named = {
            example.target: checkable(beams[row], example.box, example.category)
            for row, example in zip(rows, examples, strict=True)
        }
        scores = looks.scores(examples[0].scene, named)
        for row, example in zip(rows, examples, strict=True):
            chosen[row] = max(scores[example.target], key=scores[example.target].__getitem__)
    return [chosen[row] for row in range(len(referents))]


def _decode(model: Model, decoder: Search | MinimumBayesRisk, unroll: Unroll, batches: Iterable[Batch]) -> list[str]:
    tokens = torch.cat([decoder.decode(unroll(batch.features, batch.rows), batch) for batch in batches])
    cut_short = int(continues(tokens[:, -1]).sum())
    if cut_short and not model.speaker.speaks_words():
        log.warning("%d of %d answers were cut at %d tokens.", cut_short, len(tokens), model.speaker.config.max_length)
    texts = [spell(model.tokenizer, sequence) for sequence in tokens.tolist()]
    if "" in texts:
        message = "%d of %d answers give no expression, since they refuse, only reason or hold no word."
        log.warning(message, texts.count(""), len(texts))
    return texts
