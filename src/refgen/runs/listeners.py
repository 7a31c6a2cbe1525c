"""Opens a listener by its name. This is the one place that tells a run, a pretrained model and a user's class apart.

A new family of pretrained models needs a line in `_FAMILIES`. A new kind of trained listener needs a branch in
`listener_of` of `model_listener.py`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import nn

from refgen.data.dataset import Dataset
from refgen.data.records import Referent
from refgen.errors import RefgenError, explain_errors, prefix_errors, require
from refgen.features.names import BackboneName, Kind, imported_class
from refgen.files import digest
from refgen.listeners.base import Listener
from refgen.listeners.contrastive import ContrastiveListener
from refgen.listeners.grounding import GroundingDinoListener, Owlv2Listener
from refgen.listeners.names import listener_terms, resembles_sum
from refgen.listeners.pretrained import PretrainedListener
from refgen.listeners.summed import ListenerSum
from refgen.rewards.evaluation_mode import fixed_seed
from refgen.runs.checkpoint import Model
from refgen.runs.export import is_export, open_export
from refgen.runs.folder import Run
from refgen.runs.model_listener import ModelListener
from refgen.speakers.fingerprint import weights_fingerprint

_FAMILIES: dict[str, tuple[str, Callable[..., PretrainedListener]]] = {
    "clip": ("AutoModel", ContrastiveListener),
    "siglip": ("AutoModel", ContrastiveListener),
    "owlv2": ("AutoModelForZeroShotObjectDetection", Owlv2Listener),
    "grounding-dino": ("AutoModelForZeroShotObjectDetection", GroundingDinoListener),
}
"""For each `model_type`, the class of transformers that loads it, and the listener that is made of it."""
_CHOICES = "Give a run, an export, CLIP, SigLIP, OWLv2, Grounding DINO, or your module.Class."


class ListenerKind(Enum):
    """What a listener's name stands for."""

    RUN = auto()
    EXPORT = auto()
    MODEL_FOLDER = auto()
    HUB = auto()
    PLUGIN = auto()
    SUM = auto()

    @classmethod
    def of(cls, name: str | Path) -> "ListenerKind":
        """Tell the kind without opening anything. A name that is nothing else is taken for a missing run."""
        path = Path(name).expanduser()
        if Run(path).exists:
            return cls.RUN
        if len(listener_terms(name)) > 1:
            return cls.SUM
        if is_export(path):
            return cls.EXPORT
        if (path / "config.json").is_file():
            return cls.MODEL_FOLDER
        if not path.parts or path.parts[0] == "runs" or Path(path.parts[0]).exists():
            return cls.RUN
        if len(path.parts) == 2:
            return cls.HUB
        return cls.PLUGIN if BackboneName.parse(str(name)).kind is Kind.PLUGIN else cls.RUN


@dataclass(frozen=True)
class ExternalListener:
    """A pretrained model or a user's class. It reads scenes, and refgen knows nothing of its training."""

    listener: Listener
    code: str = ""
    """What identifies it besides its weights."""

    @property
    def networks(self) -> list[nn.Module]:
        """The listener if it is a module, and otherwise the modules among its attributes."""
        if isinstance(self.listener, nn.Module):
            return [self.listener]
        return [value for value in vars(self.listener).values() if isinstance(value, nn.Module)]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the code and the weights."""
        weights = [weight for network in self.networks for weight in network.state_dict().values()]
        return digest(self.code, *(weights_fingerprint([weight]) for weight in weights))

    @property
    def identity(self) -> tuple[str, ...]:
        """The fingerprint alone, since there is no run to give an id."""
        return (self.fingerprint,)

    def for_referents(self, dataset: Dataset, referents: Sequence[Referent]) -> Listener:
        """Give the listener, which is ready for any scene."""
        return self.listener


Part = ModelListener | ExternalListener


@dataclass(frozen=True)
class OpenedListener:
    """What a listener's name stands for: one listener, or the parts of a sum."""

    parts: tuple[Part, ...]
    weights: tuple[float, ...] = (1.0,)

    @property
    def models(self) -> list[ModelListener]:
        """The parts that refgen trained."""
        return [part for part in self.parts if isinstance(part, ModelListener)]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the code and the weights of all parts."""
        if len(self.parts) == 1:
            return self.parts[0].fingerprint
        return digest(repr(self.weights), *(part.fingerprint for part in self.parts))

    @property
    def identity(self) -> tuple[str, ...]:
        """The identities of the parts, and last the fingerprint of the whole."""
        identities = [name for part in self.parts for name in part.identity]
        return tuple(dict.fromkeys([*identities, self.fingerprint]))

    def join(self, listeners: Sequence[Listener]) -> Listener:
        """Make one listener of those of the parts."""
        if len(listeners) == 1:
            return listeners[0]
        return ListenerSum(list(zip(self.weights, listeners, strict=True)))

    def for_referents(self, dataset: Dataset, referents: Sequence[Referent]) -> Listener:
        """Make the listener that chooses among all objects of the referents' photos."""
        return self.join([part.for_referents(dataset, referents) for part in self.parts])


def open_listener(name: str | Path, device: torch.device | str = "cpu") -> OpenedListener:
    """Open a listener of any kind, in evaluation mode.

    Args:
        name: A run, an export, a model's folder, `OWNER/MODEL[@REVISION]` on Hugging Face, an imported
            `module.Class`, or a sum of those, as in `FIRST+0.5*SECOND`.
        device: Where it computes. A user's class is moved there if it is a `torch.nn.Module`.
    """
    return open_listeners([name], device)[0]


def open_listeners(names: Sequence[str | Path], device: torch.device | str = "cpu") -> list[OpenedListener]:
    """Open several listeners as `open_listener` does. A part that several of them have is loaded once."""
    open_part = cache(lambda part: _open_part(part, device))
    listeners = []
    for name in names:
        weights, parts = zip(*_terms(name), strict=True)
        listeners.append(OpenedListener(tuple(map(open_part, parts)), weights))
    return listeners


def part_names(name: str | Path) -> list[str]:
    """List the names of a sum's parts, or else the name itself."""
    return [part for _, part in _terms(name)]


def check_listener_name(name: str) -> None:
    """Refuse a mistyped name, without loading any weights."""
    for part in part_names(name):
        _refuse_mistyped_sum(part)
        kind = ListenerKind.of(part)
        if kind is ListenerKind.RUN:
            Run.open(part)
        elif kind is ListenerKind.PLUGIN:
            _find_class(part)
        elif kind is not ListenerKind.EXPORT:
            _find_family(part)


def _terms(name: str | Path) -> list[tuple[float, str]]:
    if ListenerKind.of(name) is not ListenerKind.SUM:
        return [(1.0, str(name))]
    terms = listener_terms(name)
    require(all(part for _, part in terms), f"The listener {name} lacks a name. Write a sum as FIRST+0.5*SECOND.")
    return terms


def _refuse_mistyped_sum(name: str) -> None:
    require(
        Path(name).expanduser().exists() or not resembles_sum(name),
        f"The listener {name} does not exist. If you mean a sum, write it as FIRST+0.5*SECOND, "
        "with a decimal weight before each term but the first.",
    )


def _open_part(name: str, device: torch.device | str) -> Part:
    _refuse_mistyped_sum(name)
    kind = ListenerKind.of(name)
    if kind in (ListenerKind.RUN, ListenerKind.EXPORT):
        run = Run.open(name) if kind is ListenerKind.RUN else None
        path = run.path if run else Path(name).expanduser()
        model = Model.open(run) if run else open_export(path)
        model.speaker.to(device)
        return ModelListener(path, model, run)
    with fixed_seed():  # Building a model draws random numbers, which must not be those of a training.
        opened = _open_class(name) if kind is ListenerKind.PLUGIN else _open_pretrained(name)
    if isinstance(opened.listener, nn.Module):
        opened.listener.to(device)
    for network in opened.networks:
        network.eval()
    return opened


def _find_class(name: str) -> type[Listener]:
    listener_class = imported_class(name)
    if listener_class is None:
        raise RefgenError(f"The listener {name} is no run, and no class that is imported. Give its file as --plugins.")
    if not issubclass(listener_class, Listener):
        raise RefgenError(f"{name} is no listener. Make it a subclass of refgen.listeners.Listener.")
    return listener_class


def _open_class(name: str) -> ExternalListener:
    listener_class = _find_class(name)
    with explain_errors(f"{name}() failed", "It must have a method score(texts, scene), and need no arguments."):
        listener = listener_class()
    temperature = listener.temperature
    require(
        isinstance(temperature, int | float) and 0 < temperature < math.inf,
        f"The temperature of {name} is {temperature!r}. It must be a finite number above 0.",
    )
    module_file = getattr(inspect.getmodule(listener_class), "__file__", None)  # A notebook has none.
    return ExternalListener(listener, digest(name, Path(module_file).read_bytes() if module_file else ""))


def _find_family(name: str) -> str:
    from refgen.features.hub import load_config  # imports timm

    with prefix_errors(f"The listener {name} is not a run, so it was taken for a pretrained model."):
        family = load_config(name).model_type
    require(family in _FAMILIES, f"{name} is a {family} model, which refgen cannot use as a listener. {_CHOICES}")
    return family


def _open_pretrained(name: str) -> ExternalListener:
    from refgen.features.hub import load_processor, load_whole  # imports timm

    loader, make_listener = _FAMILIES[_find_family(name)]
    return ExternalListener(make_listener(load_whole(loader, name), load_processor(name)))
