"""Checkpoints: tensors and plain data only, so that they load with `weights_only=True`."""

import io
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from refgen.errors import RefgenError, require
from refgen.features.cache import FeatureCache
from refgen.files import atomic_file, check_format, digest
from refgen.models import Speaker, SpeakerConfig
from refgen.runs.folder import Run
from refgen.text import Vocabulary

FORMAT = 1
_SPEAKER = "speaker."


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch reports a full disk as a RuntimeError of its own
    torch.save(content, buffer)
    with atomic_file(path) as file:
        file.write(buffer.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise RefgenError(
            f"{path} is not a whole checkpoint of plain data. Restore it from a copy, or train into a new folder."
        ) from error
    check_format(content.get("refgen") if isinstance(content, dict) else None, FORMAT, path)
    return dict(content)


@dataclass(frozen=True)
class Model:
    """A speaker with what is needed to feed it and to read its output."""

    speaker: Speaker
    vocabulary: Vocabulary
    backbone: str
    features: str
    """The backbone's fingerprint."""

    @classmethod
    def open(cls, run: Run) -> "Model":
        """The run's best model, on the CPU and in evaluation mode."""
        require(
            run.best.is_file(),
            f"{run.best} does not exist. It is written at the first validation: finish training {run.path}.",
        )
        content = load_checkpoint(run.best)
        card = content["refgen"]
        vocabulary = Vocabulary(card["words"])
        with torch.device("meta"):  # no initial weights, so the random state is left alone
            speaker = Speaker(SpeakerConfig(**card["speaker"]), len(vocabulary), card["widths"])
        weights = {key.removeprefix(_SPEAKER): value for key, value in content["state_dict"].items()}
        speaker.load_state_dict(weights, assign=True)
        return cls(speaker.eval(), vocabulary, card["backbone"], card["features"])

    @property
    def fingerprint(self) -> str:
        """A digest of the weights."""
        return digest(*(value.cpu().numpy().tobytes() for value in self.speaker.state_dict().values()))

    def card(self) -> dict[str, Any]:
        """What a checkpoint holds beside the weights, under the key `refgen`."""
        settings = asdict(self.speaker.config)
        del settings["engine"]  # a choice for each machine
        return {
            "format": FORMAT,
            "words": list(self.vocabulary.words),
            "speaker": settings,
            "widths": self.speaker.widths,
            "backbone": self.backbone,
            "features": self.features,
        }

    def save(self, path: Path, **progress: float | None) -> None:
        weights = {key: value.cpu() for key, value in self.speaker.state_dict(prefix=_SPEAKER).items()}
        save_checkpoint(path, {"refgen": self.card(), "state_dict": weights, **progress})

    def require_features(self, cache: FeatureCache, run: Run) -> None:
        other = "other weights or categories" if cache.backbone == self.backbone else cache.backbone
        require(
            cache.fingerprint == self.features,
            f"{run.path} was trained on {self.backbone} features, and {cache.path} holds features of {other}. "
            "Use the backbone that it was trained on.",
        )
