"""Loads an experiment's data and model, and checks them against its run folder."""

import logging
import shlex
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from refgen.batches import blocks
from refgen.batches.tokens import token_counts
from refgen.config.components import borrowed_names
from refgen.config.experiment import Experiment
from refgen.config.fingerprints import fingerprints, open_seed_model, require_same
from refgen.config.flags import as_text
from refgen.data.dataset import Dataset
from refgen.decoding.steering import Steering
from refgen.errors import require
from refgen.features.cache import PATCHES, PHOTO_GRID, REGION_PATCHES, FeatureCache, folder_name
from refgen.features.extract import extract, is_extracted
from refgen.features.freshness import require_fresh
from refgen.features.names import LABELS, BackboneName
from refgen.features.provenance import require_source
from refgen.files import is_vacant
from refgen.identity import Identity
from refgen.metrics.scores import Scorer
from refgen.rewards.comprehension import Borrowed
from refgen.runs.checkpoint import Model, load_checkpoint
from refgen.runs.folder import Run
from refgen.runs.listeners import ListenerKind, part_names
from refgen.runs.split_steering import steer_on_split
from refgen.runs.train_overlap import count_trained_photos, warn_of_trained_photos
from refgen.runs.training_data import is_own_data
from refgen.runs.transfer import transfer
from refgen.semantics.meanings import source_fingerprints
from refgen.speakers.base import Speaker, speaker_class
from refgen.speakers.config import CHOOSE_BLOCKS, TIED_TO_WEIGHTS, SpeakerConfig
from refgen.speakers.pretrained.frozen import sharing_frozen_weights
from refgen.training.datamodule import ReferentData
from refgen.training.needs import frozen_precision

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    """All that an experiment needs in order to train."""

    data: ReferentData
    model: Model
    seeded: bool
    """Whether the model has a seed model's weights."""
    fingerprints: Identity
    """What identifies the run's inputs."""


@sharing_frozen_weights()
def assemble(experiment: Experiment, scorer: Scorer, precision: str = "32-true") -> Assembly:
    """Load the data, build the model and bind the experiment's strategy to it. Nothing is written in the run.

    Args:
        experiment: The run's settings.
        scorer: The validation's scorer, whose METEOR process a reward shares.
        precision: That of training, in which a pretrained speaker's frozen weights are held by default.
    """
    _index_photos(experiment)
    seed_model = open_seed_model(experiment)
    input_fingerprints = fingerprints(experiment, seed_model)
    require_usable(experiment, input_fingerprints)
    seed_card = _seed_card(experiment, seed_model)
    config = _complete_speaker_config(experiment, seed_card)
    if config.model:
        config.frozen_precision = frozen_precision(experiment, precision)
    data = _load_data(experiment, config, seed_card)
    _require_unexposed_judges(experiment, data.dataset)

    torch.manual_seed(experiment.seed)
    model = _build_model(experiment, config, data, seed_model, seed_card)
    strategy = experiment.strategy
    strategy.bind(model.speaker, data.context(scorer.meteor), experiment.optimizer)
    model = replace(
        model,
        speaks=strategy.speaks,
        listens=strategy.listens,
        reinforcer=strategy.reinforcer,
        listener_lineage=_listener_lineage(experiment, seed_model, seed_card),
        counts=token_counts(data.train.targets, len(data.tokenizer), seed_card.get("counts", ())),
        extraction=data.cache.options,
    )
    steering = experiment.validation.steering
    if steering != Steering():
        strategy.steered_unroll = steer_on_split(steering, model, data.dataset, data.val.referents, data.cache)

    data_fingerprints = {**data.cache.identity, "vocabulary": data.vocabulary.fingerprint}
    all_fingerprints = input_fingerprints | data_fingerprints | source_fingerprints(strategy)
    return Assembly(data, model, seeded=seed_model is not None, fingerprints=all_fingerprints)


def _index_photos(experiment: Experiment) -> None:
    """List the photos for a model that reads them itself, which therefore needs no `refgen extract` first."""
    experiment.require_data()
    backbone = experiment.data.backbone
    dataset = Dataset.open(experiment.data.path)
    if experiment.speaker.kind != "pretrained" or is_extracted(dataset, backbone):
        return
    from refgen.features.hub import reads_photos  # imports timm

    if reads_photos(BackboneName.parse(backbone)):
        extract(dataset, backbone, wait=True)


def require_usable(experiment: Experiment, wanted: Identity) -> None:
    """Refuse a folder that is not a run, or that holds one with other settings or other fingerprints than `wanted`."""
    run = experiment.run
    require_same(experiment, wanted)
    require(run.exists or is_vacant(run.path), f"{run.path} exists and is not a run. Give --out a new folder.")


def _seed_card(experiment: Experiment, seed_model: Model | None) -> dict[str, Any]:
    """Describe the seed model, or return an empty card if the run has none."""
    if not experiment.seed_run:
        return {}
    if seed_model is None:  # The run resumes and its seed model is gone, so its own card stands in.
        return load_checkpoint(experiment.run.last, lazily=True)["refgen"]
    _require_fitting_seed_model(experiment, seed_model, experiment.seed_run)
    return seed_model.card()


def _require_fitting_seed_model(experiment: Experiment, seed_model: Model, seed_run: Run) -> None:
    """Refuse a seed model that lacks what the strategy trains, or whose speaker has other sizes."""
    require(
        seed_model.speaks or not experiment.strategy.needs_seed_model,
        f"The seed model {seed_run.path} is a listener, and cannot speak. Give --init_from a run of mle or slr.",
    )
    require(
        seed_model.listens or seed_model.speaker.listener is not None or not experiment.strategy.listens,
        f"The seed model {seed_run.path} has no listener to go on training. Leave out --init_from.",
    )
    differences = []
    flags = []
    for name in TIED_TO_WEIGHTS:
        value = getattr(experiment.speaker, name)
        seed_value = getattr(seed_model.speaker.config, name)
        if name not in CHOOSE_BLOCKS and value != seed_value:
            differences.append(f"speaker.{name} is {value}")
            flags.append(f"--speaker.{name} {shlex.quote(as_text(seed_value))}")
    require(
        not differences,
        f"{', '.join(differences)}, and the seed model {seed_run.path} has another speaker. "
        f"To take that one, add: {' '.join(flags)}",
    )


def _complete_speaker_config(experiment: Experiment, seed_card: dict[str, Any]) -> SpeakerConfig:
    """Decide the speaker's settings that depend on the features and on the seed model."""
    config = experiment.speaker
    dataset = Dataset.open(experiment.data.path)
    cache = FeatureCache.open(dataset, experiment.data.backbone)
    require_fresh(dataset, cache)
    has_seed_features = seed_card.get("features") == cache.fingerprint

    labels = config.labels
    if labels is None:
        seed_saw_labels = seed_card.get("backbone") == LABELS or seed_card.get("speaker", {}).get("labels")
        labels = bool(seed_saw_labels and dataset.annotations.categories)
    if cache.backbone == LABELS:  # Its features are the labels already.
        labels = False
    patches = config.patches
    if patches is None:
        patches = "patches" in seed_card["widths"] if has_seed_features else cache.has(PATCHES)
        if config.kind == "transformer" and not has_seed_features and not experiment.run.last.exists():
            _require_own_patches(dataset, cache)
    config = replace(config, patches=patches, labels=labels)
    config = speaker_class(config.kind).for_features(config, cache, seed_card)

    # This comes last, since finding a pretrained speaker's model may have fetched a later commit of it.
    if not experiment.run.last.exists():
        require_source(cache, experiment.data.backbone, dataset, check_weights=not has_seed_features)
    return config


def _require_own_patches(dataset: Dataset, cache: FeatureCache) -> None:
    """Refuse the few patches that were kept for the pretrained speaker, unless a `--name` has asked for this cache."""
    is_for_pretrained = cache.has(REGION_PATCHES) and cache.grid == PHOTO_GRID
    require(
        not is_for_pretrained or cache.path.name != folder_name(cache.backbone),
        f"{cache.path} keeps only the {PHOTO_GRID}×{PHOTO_GRID} patches that the pretrained speaker reads. For all of "
        f"them, run refgen extract {dataset.path} --backbone {cache.backbone} --name NEW, and train with "
        "--data.backbone NEW. To train on these, add --speaker.patches true.",
    )


def _load_data(experiment: Experiment, config: SpeakerConfig, seed_card: dict[str, Any]) -> ReferentData:
    """Load the splits with the feature blocks and the tokenizer that the speaker takes."""
    speaker_type = speaker_class(config.kind).variant(config)
    data = ReferentData(
        experiment.data,
        config.max_length,
        experiment.seed,
        blocks=speaker_type.feature_blocks(config),
        max_objects=config.max_objects,
        known_words=seed_card.get("words", ()),
        required_words=speaker_type.required_words,
        make_tokenizer=partial(speaker_type.make_tokenizer, config),
    )
    most_referents = max(1, speaker_type.sequences_per_batch // experiment.validation.steering.cost)
    data.validation_batch_size = min(data.validation_batch_size, most_referents)
    return data


def _require_unexposed_judges(experiment: Experiment, dataset: Dataset) -> None:
    """Refuse to start with a listener or reinforcer that trained on held-out photos, which it would pass on."""
    held_out = [referent for referent in dataset.annotations.referents if referent.split != "train"]
    for path in [part for name in borrowed_names(experiment.settings) for part in part_names(name)]:
        if ListenerKind.of(path) is not ListenerKind.RUN:  # Nothing is known of a pretrained model's photos.
            continue
        judge = Run.open(path)
        if is_own_data(judge, dataset):
            continue
        seen = count_trained_photos(judge, dataset, held_out)
        require(
            not seen or experiment.run.last.exists(),
            f"{judge.path}, or a model that it started from, was trained on {seen:,} photos that {dataset.name} holds "
            "out. What it learnt of them would reach the speaker. Train it on this data set, or on one made by --join.",
        )
        warn_of_trained_photos(judge, dataset, held_out)


def _build_model(
    experiment: Experiment,
    config: SpeakerConfig,
    data: ReferentData,
    seed_model: Model | None,
    seed_card: dict[str, Any],
) -> Model:
    """Build the model to train, with the seed model's weights if there is one."""
    strategy = experiment.strategy
    cache = data.cache
    has_listener = seed_card.get("listener", False) or strategy.listens
    speaker = Speaker.create(config, data.vocabulary, data.train.widths, has_listener)
    sees_labels = cache.backbone == LABELS or blocks.has_labels(speaker.widths)
    categories = tuple(data.dataset.annotations.categories.values()) if sees_labels else ()
    model = Model(speaker, data.vocabulary, cache.backbone, cache.fingerprint, categories=categories)

    seed_run = experiment.seed_run
    is_new_run = not experiment.run.last.exists()
    if seed_model and seed_run:
        report = transfer(seed_model, model)
        if report and is_new_run:
            log.info("From %s: %s", seed_run.path, report)
    elif strategy.needs_seed_model and is_new_run:
        log.warning(
            "No seed model is given, and from random weights %s learns little. "
            "Train mle first, and pass that run as --init_from.",
            type(strategy).__name__,
        )
    return model


def _listener_lineage(experiment: Experiment, seed_model: Model | None, seed_card: dict[str, Any]) -> tuple[str, ...]:
    """List the identities of the seed models, and of the listeners and reinforcers that rewarded them or this run.

    Any seed model counts, since a speaker can be turned into a listener.
    """
    lineage = list(seed_card.get("teachers", ()))
    if seed_model and experiment.seed_run:
        lineage += seed_model.identity(experiment.seed_run)
    for module in experiment.strategy.modules():
        if isinstance(module, Borrowed):
            lineage += module.identity
    return tuple(dict.fromkeys(lineage))
