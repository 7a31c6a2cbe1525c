"""What both engines of the pretrained speaker do with frozen weights: load them once, add LoRA, and store neither."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from refgen.errors import explain_errors, require

Network = TypeVar("Network", bound=nn.Module)

_loaded: ContextVar[dict[Hashable, Any] | None] = ContextVar("loaded", default=None)


@contextmanager
def sharing_frozen_weights() -> Iterator[None]:
    """Have the speakers that are built inside the block, such as a run's and its seed model, share their memory."""
    token = _loaded.set({})
    try:
        yield
    finally:
        _loaded.reset(token)


def load_frozen(key: Hashable, load: Callable[[], Network]) -> Network:
    """Call `load` for a network. Inside `sharing_frozen_weights`, the frozen weights of a `key` are loaded once.

    `load` must freeze them, and nothing may write to them after it. Any weights that train are copied.
    """
    loaded = _loaded.get()
    if loaded is None:
        return load()
    if key not in loaded:
        loaded[key] = load()
    network = loaded[key]
    # Each copy has parameters of its own on the same memory, so that moving one to a device leaves the others.
    frozen = [weight for weight in network.parameters() if not weight.requires_grad]
    shared: dict[int, Any] = {id(weight): nn.Parameter(weight.data, False) for weight in frozen}
    shared |= {id(buffer): buffer for buffer in network.buffers()}
    return copy.deepcopy(network, shared)


def import_peft() -> ModuleType:
    """Import peft, or say how to install it."""
    with explain_errors("The pretrained speaker needs peft", "Run: pip install 'refgen[vlm]'", (ImportError,)):
        import peft
    return peft


def add_lora(model: nn.Module, layers: Sequence[str], rank: int) -> None:
    """Put LoRA in float32 on the linear `layers` of a frozen model, with an alpha of twice its rank."""
    peft = import_peft()
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(layers)), model)
    for weight in model.parameters():
        if weight.requires_grad:  # peft gives them the precision of the frozen weights.
            weight.data = weight.data.float()


def keep_frozen_out_of_checkpoints(speaker: Any, part: str, fingerprint: str) -> None:
    """Have a speaker's `state_dict` hold `fingerprint` in place of the frozen weights of its submodule `part`."""
    speaker.register_buffer("frozen_digest", torch.tensor(list(fingerprint.encode()), dtype=torch.uint8))
    weights = getattr(speaker, part).state_dict(prefix=f"{part}.", keep_vars=True)
    speaker._frozen_names = {name for name, weight in weights.items() if not weight.requires_grad}
    speaker.register_state_dict_post_hook(_leave_out_frozen)
    speaker.register_load_state_dict_pre_hook(_require_same_frozen)
    speaker.register_load_state_dict_post_hook(_allow_missing_frozen)


def _leave_out_frozen(speaker: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in speaker._frozen_names:
        del state[prefix + name]


def _require_same_frozen(speaker: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    require(
        state[f"{prefix}frozen_digest"].cpu().equal(speaker.frozen_digest.cpu()),
        f"{speaker.config.model} holds other weights, configuration, tokens, chat template or picture settings than "
        "this speaker was tuned on. Restore them, or give their folder as --weights (to train: --speaker.model).",
    )


def _allow_missing_frozen(speaker: Any, keys: Any) -> None:
    frozen_names = tuple(speaker._frozen_names)
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith(frozen_names)]
