"""Writes an export."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from refgen import __version__
from refgen.errors import require
from refgen.features.model_files import base_of, settings_without_paths
from refgen.features.names import ADAPTER_CONFIG, BackboneName
from refgen.features.networks import create_network
from refgen.files import atomic_folder, is_vacant, write_json, write_text
from refgen.runs.checkpoint import Model
from refgen.runs.export import bundled_weights
from refgen.runs.export_adapter import write_adapter
from refgen.runs.export_config import BUNDLED, FORMAT, MARK, require_portable_options
from refgen.runs.export_files import ADAPTER, BUNDLED_BASE, CONFIG, DATA_FILES, WEIGHTS, config_digest, file_digests
from refgen.runs.folder import Run
from refgen.runs.model_card import model_card
from refgen.speakers.general.speaker import GeneralSpeaker

log = logging.getLogger(__name__)


def require_vacant(out: Path) -> None:
    """Refuse to export into a folder that holds anything."""
    require(is_vacant(out), f"{out} exists. Give --out a new or empty folder.")


def write_export(
    run: Run, model: Model, backbone_weights: Path | None, scores: list[dict[str, Any]], out: Path
) -> None:
    """Write the export, whole or not at all.

    Args:
        run: The run that trained the model.
        model: The model.
        backbone_weights: The absolute path of a file or folder with weights that are not the published ones. Those
            have no public name, so they are copied in.
        scores: The scores and the signature of each evaluation.
        out: A new or empty folder.
    """
    require_vacant(out)
    card = model.card()
    card["reinforcer"] = False  # Only training needs it.
    require_portable_options(card["speaker"]["options"], run.path)
    backbone_name = Path(model.backbone).name if Path(model.backbone).is_absolute() else model.backbone
    scores = [entry | {"signature": entry["signature"].replace(model.backbone, backbone_name)} for entry in scores]

    with atomic_folder(out) as folder:
        _bundle_backbone(card, backbone_weights, folder)
        _save({f"speaker.{key}": value for key, value in model.speaker.state_dict().items()}, folder / WEIGHTS)
        config = {
            MARK: True,
            "format": FORMAT,
            "refgen": __version__,
            "model": card,
            "weights": model.fingerprint,
            "scores": scores,
            "files": file_digests(folder),
        }
        write_json(folder / CONFIG, config | {"digest": config_digest(config)})
        readme = model_card(out.resolve().name, run, model, backbone_name, scores)
        if isinstance(model.speaker, GeneralSpeaker):
            readme += write_adapter(model.speaker, folder)
            _copy_settings(folder / ADAPTER / "tokenizer_config.json", folder / ADAPTER)
        write_text(folder / "README.md", readme)


def _bundle_backbone(card: dict[str, Any], backbone_weights: Path | None, folder: Path) -> None:
    """Copy a pretrained network that has no public name into `folder`, and make the card name the copy."""
    backbone = BackboneName.parse(card["backbone"])
    places = [Path(place) for place in (card["speaker"]["model"], backbone_weights, backbone.path) if place]
    model_folder = next((place for place in places if place.is_absolute() and place.is_dir()), None)
    if model_folder:
        _copy_model(model_folder, folder / BUNDLED)
        card["backbone"] = str(replace(backbone, source=BUNDLED, revision=None))
        if card["speaker"]["model"]:
            card["speaker"]["model"] = BUNDLED
    elif backbone_weights:
        # They are saved anew, since a training checkpoint may hold paths and much else.
        network = create_network(card["backbone"], backbone_weights)
        _save(network.state_dict(), bundled_weights(folder, card["features"]))


def _save(weights: dict[str, Tensor], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    unshared = {key: value.cpu().contiguous().clone() for key, value in weights.items()}
    path.write_bytes(safetensors.torch.save(unshared))


def _copy_model(source: Path, target: Path) -> None:
    """Copy the data files of a Hugging Face model, or of an adapter and its base model, and none of their code."""
    files = sorted({file for pattern in DATA_FILES for file in source.glob(pattern)})
    require(
        any(file.suffix == ".safetensors" for file in files),
        f"{source} holds no safetensors. Save the model there again with save_pretrained.",
    )
    log.info("Copying the model in %s (%.0f MB).", source, sum(file.stat().st_size for file in files) / 1e6)
    target.mkdir(parents=True)
    for file in files:
        if file.name.endswith("config.json"):
            _copy_settings(file, target)
        else:
            shutil.copyfile(file, target / file.name)

    if base := base_of(str(source)):
        if base.path:
            _copy_model(base.path, target / BUNDLED_BASE)
        base_name = BUNDLED_BASE if base.path else base.source
        _copy_settings(source / ADAPTER_CONFIG, target, base_model_name_or_path=base_name)


def _copy_settings(file: Path, target: Path, **added: str) -> None:
    """Copy a JSON file into the folder `target`, without its paths."""
    write_json(target / file.name, settings_without_paths(file) | added)
