"""Merges the common prefixes of each referent's sequences, so that each is scored once."""

from typing import NamedTuple

import torch
from torch import Tensor

from refgen.speakers.transformer.layout import Layout
from refgen.speakers.unrolling import teacher_forcing_inputs
from refgen.text import PAD


class MergedPrefixes(NamedTuple):
    """The distinct prefixes of each referent's sequences. Each is a node, and has a slot in its referent's row."""

    tokens: Tensor
    """`[nodes]`: each prefix's last token."""
    positions: Tensor
    """`[nodes]`: the position of that token, where START has 0."""
    layout: Layout
    paths: Tensor
    """`[nodes, max_length]`: the nodes from the root to each node, which is repeated to the end."""
    node_index: Tensor
    """`[referents, n, max_length]`: the node that predicts each token."""

    def visible_slots(self) -> Tensor:
        """Mark, as `[referents, slots, slots]`, where the second slot holds the first one or an ancestor of it."""
        slots = self.paths - self.paths[:, :1]
        marks = torch.zeros(len(slots), self.layout.slots, dtype=torch.bool, device=slots.device)
        visible = self.layout.to_grid(marks.scatter_(1, slots, True))
        visible[..., 0] = True  # An empty slot sees the root, because a softmax over nothing is not finite.
        return visible


def merge_prefixes(sequences: Tensor) -> MergedPrefixes:
    """Merge the common prefixes of `[referents, n, max_length]` sequences."""
    referents, n, length = sequences.shape
    inputs = teacher_forcing_inputs(sequences)
    all_positions = torch.arange(length, device=sequences.device)
    is_needed = (sequences != PAD) | (all_positions == 0)

    # A prefix belongs to the first sequence that has it, and the others read that one's node.
    same_token = (inputs[:, :, None] == inputs[:, None]) & is_needed[:, None]  # [referents, n, n, length]
    same_prefix = same_token.cummin(-1).values
    owners = same_prefix.view(torch.uint8).argmax(2)
    is_owner = owners == torch.arange(n, device=sequences.device)[:, None]
    is_node = (is_needed & is_owner).flatten(1)  # [referents, n * length]
    owned_slots = (is_node.cumsum(1) - 1).view(sequences.shape)
    slots = owned_slots.gather(1, owners).where(is_needed, 0)  # [referents, n, length]

    node_referents, node_places = is_node.nonzero().T
    node_positions = node_places % length
    node_slots = slots.flatten(1)[node_referents, node_places]
    node_counts = is_node.sum(1)
    slot_count = int(node_counts.max())
    layout = Layout(referents, slot_count, node_referents * slot_count + node_slots)

    first_nodes = node_counts.cumsum(0) - node_counts
    node_index = first_nodes[:, None, None] + slots
    whole_paths = node_index[node_referents, node_places // length]
    paths = whole_paths.gather(1, all_positions.minimum(node_positions[:, None]))
    node_tokens = inputs.flatten(1)[node_referents, node_places]
    return MergedPrefixes(node_tokens, node_positions, layout, paths, node_index)
