"""Matrix products, through the library that is fastest on this CPU.

torch gives float32 products to MKL, which uses no AVX-512 on AMD's CPUs. oneDNN does, and is twice as fast there.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

# The CPU's name decides and not a timing, so that a resumed run rounds as it did before.
_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
ONEDNN_IS_FASTER = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f") and torch.backends.mkldnn.is_available()
_FEWEST_MULTIPLICATIONS = 2**21
"""A smaller product takes less time than oneDNN needs to start one."""


def uses_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether large products of this type now go to oneDNN in place of MKL."""
    is_float32_on_cpu = device.type == "cpu" and dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return bool(ONEDNN_IS_FASTER) and is_float32_on_cpu and not torch.compiler.is_compiling()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply `[m, k]` by `[k, n]` and add any `[n]` bias. The result may have no gradient."""
    if _suits_onednn(left, right):
        bias = None if bias is None else bias.contiguous()  # oneDNN would ignore its strides.
        return torch.ops.mkldnn._linear_pointwise(left, _dense(right.T), bias, "none", [], "")
    return left @ right if bias is None else torch.addmm(bias, left, right)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute what `torch.nn.functional.linear` does, with the same gradients."""
    if not _suits_onednn(inputs, weight.T):
        return nn.functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    return _Linear.apply(rows, weight, bias).view(*inputs.shape[:-1], -1)


def speed_up_linear_layers(model: nn.Module) -> None:
    """Make a model's `nn.Linear` layers compute with `linear`."""
    for layer in model.modules():
        if type(layer) in (nn.Linear, NonDynamicallyQuantizableLinear):  # The second is in `nn.MultiheadAttention`.
            layer.__class__ = _LinearLayer


class _LinearLayer(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return uses_onednn(left.device, left.dtype) and left.numel() * right.shape[1] >= _FEWEST_MULTIPLICATIONS


def _dense(matrix: Tensor) -> Tensor:
    """Copy a matrix that has gaps between its rows or columns, for which oneDNN has only a very slow kernel."""
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


class _Linear(torch.autograd.Function):
    """A linear layer on `[rows, width]` inputs, whose three products all go through `product`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            linear(d_outputs, weight.T) if needs_rows else None,
            linear(d_outputs.T, rows.T) if needs_weight else None,
            d_outputs.sum(0) if needs_bias else None,
        )
