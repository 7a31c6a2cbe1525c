"""The attention of `transformers`' models, through the kernels that are fastest on this CPU.

torch's fused attention gives its bfloat16 products to MKL, which on AMD's CPUs is slower at them than at float32.
"""

from typing import Any

import torch
from torch import Tensor, nn

from refgen.features.products import ONEDNN_IS_FASTER

_NAME = "refgen_sdpa"
_SCORES_OF_A_HEAD = range(2**15, 2**22)
"""With fewer pairs of a query and a key, oneDNN takes too long to start. More do not fit into the processor's cache."""


def speed_up_attention(model: Any) -> None:
    """Replace a model's fused attention, if this CPU has a faster way. It still serves float32 and other devices."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    parts = [model.config, *(getattr(model.config, name) for name in model.config.sub_configs)]
    if ONEDNN_IS_FASTER and all(part._attn_implementation == "sdpa" for part in parts):
        AttentionInterface.register(_NAME, attend)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)


def attend(
    layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Compute what `transformers`' `sdpa_attention_forward` does, from the same arguments."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    is_bfloat16 = values.dtype == torch.bfloat16
    if values.device.type != "cpu" or not is_bfloat16:
        return sdpa_attention_forward(layer, queries, keys, values, attention_mask, **options)

    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(layer, "is_causal", True)
    has_extras = attention_mask is not None or options.get("position_bias") is not None or options.get("dropout")
    sees_all = not is_causal and not has_extras and queries.shape[1] == keys.shape[1]
    is_frozen = not any(tensor.requires_grad for tensor in (queries, keys, values))
    if sees_all and is_frozen and queries.shape[2] * keys.shape[2] in _SCORES_OF_A_HEAD:
        return _head_by_head(queries, keys, values, options.get("scaling")), None

    if attention_mask is not None and attention_mask.is_floating_point():
        attention_mask = attention_mask.float()
    with torch.autocast("cpu", enabled=False):
        widened = (queries.float(), keys.float(), values.float())
        attended, _ = sdpa_attention_forward(layer, *widened, attention_mask, **options)
    return attended.to(values.dtype), None


def _head_by_head(queries: Tensor, keys: Tensor, values: Tensor, scaling: float | None) -> Tensor:
    """Attend as a vision tower does, from `[batch, heads, length, head_size]` to `[batch, length, heads, head_size]`.

    The scores are rounded to bfloat16 before the softmax, as in `transformers`' eager attention.
    """
    scaled = queries * (scaling or queries.shape[-1] ** -0.5)
    by_head = (tensor.flatten(0, 1).to(values.dtype).contiguous() for tensor in (scaled, keys, values))
    attended = [(query @ key.T).softmax(-1) @ value for query, key, value in zip(*by_head, strict=True)]
    return torch.stack(attended).unflatten(0, queries.shape[:2]).transpose(1, 2).contiguous()
