"""Helpers for mixed precision."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from refgen.features.hardware import has_bfloat16
from refgen.features.products import product, uses_onednn


def full_precision(tensor: Tensor) -> Tensor:
    """Convert a tensor of half precision to float32. A float64 tensor stays as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which autocast is off for `device`. It also takes a device that has no autocast."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def keep_out_of_float16(network: nn.RNNBase) -> None:
    """Make a recurrent network run in its weights' precision under CUDA's autocast.

    cuDNN runs it in float16 even under bfloat16 autocast, where no loss scaling keeps small gradients from vanishing.
    """
    network.forward = partial(_forward_without_autocast, network)


def _forward_without_autocast(network: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(network).forward, network)
    if not torch.is_autocast_enabled("cuda"):
        return forward(*args, **kwargs)
    dtype = next(network.parameters()).dtype

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
    with torch.autocast("cuda", enabled=False):
        return forward(*args, **kwargs)


class Rows(NamedTuple):
    """An operand of `Matmul`, whose number of rows changes from product to product."""

    padded: Tensor
    length: int
    """The number of rows before any padding."""


class Matmul:
    """Matrix multiplication in autocast's precision, for code that runs with autocast off.

    It reads autocast's setting when it is created, and keeps that setting for the backward pass.

    Args:
        device: Where the products are computed.
        full_dtype: The type of the results, and of the operands if autocast is off.
    """

    def __init__(self, device: torch.device, full_dtype: torch.dtype) -> None:
        is_mixed = torch.is_autocast_enabled(device.type)
        self._full_dtype = full_dtype
        self._rounded_dtype = torch.get_autocast_dtype(device.type) if is_mixed else full_dtype
        # On a CPU without native support, rounding around a float32 matmul gives the same numbers much faster.
        is_native = device.type != "cpu" or (self._rounded_dtype == torch.bfloat16 and has_bfloat16(device))
        self._operand_dtype = self._rounded_dtype if is_native else full_dtype
        self._needs_padding = needs_padding(device)

    def cast(self, weight: Tensor) -> Tensor:
        """Convert a weight to an operand. This is a separate step so that an operand can be reused."""
        return weight.detach().to(self._rounded_dtype).to(self._operand_dtype)

    def rows(self, values: Tensor) -> Rows:
        """Convert `[rows, width]` values to an operand, with any padding that speeds its products up."""
        length, width = values.shape
        if not self._needs_padding:
            return Rows(self.cast(values), length)
        padded = values.new_empty(padded_length(length), width, dtype=self._operand_dtype)
        padded[:length] = values
        padded[length:] = 0
        return Rows(padded, length)

    def __call__(self, rows: Rows, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply `[rows, m]` by `[m, n]` and add any bias, the last two from `cast`, giving full precision."""
        return self._widen(product(rows.padded, weight, bias)[: rows.length])

    def outer_sum(self, left: Rows, right: Rows) -> Tensor:
        """Sum the outer products of the rows of `[rows, m]` and `[rows, n]`, as for a weight's `[m, n]` gradient."""
        return self._widen(product(left.padded.T, right.padded))

    def _widen(self, result: Tensor) -> Tensor:
        return result.to(self._rounded_dtype).to(self._full_dtype)


def needs_padding(device: torch.device) -> bool:
    """Say whether products on `device` now go to oneDNN, in float32 or in a CPU's own bfloat16."""
    is_mixed_on_cpu = device.type == "cpu" and torch.is_autocast_enabled("cpu")
    is_bfloat16 = is_mixed_on_cpu and torch.get_autocast_dtype("cpu") == torch.bfloat16 and has_bfloat16(device)
    return is_bfloat16 or uses_onednn(device, torch.float32)


def padded_length(rows: int) -> int:
    """Round a number of rows up to a multiple of 16, and to one of eight counts between two powers of two.

    oneDNN compiles a kernel for each new shape of a product, which can take longer than the product. With few counts
    of rows, it finds them all in its cache.
    """
    next_power_of_two = 2 ** rows.bit_length()
    multiple = max(16, next_power_of_two // 16)
    return rows + -rows % multiple


def pad_rows(rows: Tensor) -> Tensor:
    """Append zeros to `[rows, ...]`, up to `padded_length`."""
    missing = padded_length(len(rows)) - len(rows)
    if not missing:
        return rows
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
