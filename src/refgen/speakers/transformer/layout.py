"""Moves values between a flat list of nodes, for linear layers, and a grid by referent, for attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from refgen.speakers.precision import needs_padding, pad_rows

SelfAttention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Attends within a layer, given its number and `[referents, heads, slots, head_size]` queries, keys and values."""


def packed_rows(mask: Tensor) -> Tensor:
    """Give each true slot of a `[referents, slots]` mask its row among the nodes, if those are just the true slots."""
    return mask.flatten().cumsum(0).view_as(mask) - 1


@dataclass(frozen=True)
class Layout:
    """Places nodes, which are prefixes, in a `[referents, slots]` grid. Linear layers skip the empty slots."""

    referents: int
    slots: int
    used: Tensor | None = None
    """`[nodes]`: each node's index in the flattened grid. None stands for all of it, in order."""
    padded: Tensor | None = None
    """`used`, followed by zeros for the spare rows of `pad_rows`. None if the nodes have no spare rows."""

    @property
    def _grid_index(self) -> Tensor | None:
        return self.used if self.padded is None else self.padded

    def with_spare_rows(self) -> "Layout":
        """Add the spare rows that make the nodes' products faster, if this device and precision need any."""
        if self.used is None or not needs_padding(self.used.device):
            return self
        return replace(self, padded=pad_rows(self.used))

    def pad(self, nodes: Tensor) -> Tensor:
        """Give `[nodes, ...]` values the spare rows, as zeros."""
        return nodes if self.padded is None else pad_rows(nodes)

    def unpad(self, nodes: Tensor) -> Tensor:
        """Drop the spare rows of `[nodes, width]` values, if they have any."""
        if self.used is None or self.padded is None:
            return nodes
        return nodes[: len(self.used)]

    def to_grid(self, nodes: Tensor) -> Tensor:
        """Lay `[nodes, width]` values out as `[referents, slots, width]`, with zeros in the empty slots."""
        flat_grid = nodes
        if self.used is not None:
            flat_grid = nodes.new_zeros(self.referents * self.slots, nodes.shape[1])
            flat_grid.index_copy_(0, self.used, self.unpad(nodes))
        return flat_grid.view(self.referents, self.slots, -1)

    def to_nodes(self, grid: Tensor) -> Tensor:
        """Read the nodes' values from `[referents, slots, ...]`, flattened to `[nodes, width]`."""
        flat_grid = grid.reshape(self.referents * self.slots, -1)
        if self._grid_index is None:
            return flat_grid
        return flat_grid.index_select(0, self._grid_index)

    def spread(self, values: Tensor) -> Tensor:
        """Give each node its referent's row of `[referents, width]` values, as `[nodes, width]`."""
        if self._grid_index is None:
            return self.to_nodes(values[:, None].expand(-1, self.slots, -1))
        return values.index_select(0, self._grid_index // self.slots)
