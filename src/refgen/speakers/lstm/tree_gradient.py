"""A custom backward pass for the prefix tree.

Autograd would visit every node and accumulate a weight gradient at every position. This pass visits only the nodes
that the loss depends on, and needs one matmul for each weight. The tests compare it with autograd.

A name that begins with `d_` is the gradient of the loss with respect to that tensor.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from refgen.speakers.lstm.decoder import State
from refgen.speakers.lstm.tree_nodes import Nodes

_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
_tanh_backward = torch.ops.aten.tanh_backward


def attach_gradient(nodes: Nodes, state: State, visual_gates: Tensor | None) -> Tensor:
    """Return the `[nodes, vocabulary]` log-probabilities, differentiable in the arguments and the decoder's weights.

    Args:
        nodes: The tree. Its initial states predict nothing, and get no row.
        state: The `[referents, hidden_size]` initial states that `nodes` was built from, with their gradient.
        visual_gates: Likewise, the `[referents, 4 * hidden_size]` term of the gates.
    """
    decoder = nodes.decoder
    lstm = decoder.lstm
    hidden, cell = state
    return _TreeRows.apply(
        nodes,
        hidden,
        cell,
        visual_gates,
        decoder.embedding.weight,
        lstm.weight_ih,
        lstm.weight_hh,
        lstm.bias_ih,
        lstm.bias_hh,
        decoder.output.weight,
        decoder.output.bias,
    )


class _GateGradients(NamedTuple):
    """The gradients of the gates' pre-activations, summed over the nodes that share a token and over siblings."""

    tokens: Tensor
    by_token: Tensor
    """`[tokens, 4 * hidden_size]`."""
    parents: Tensor
    by_parent: Tensor
    """`[parents, 4 * hidden_size]`."""


class _TreeRows(torch.autograd.Function):
    """Hands out the rows that `Nodes` has computed. The other inputs are given only to receive their gradients."""

    @staticmethod
    def forward(ctx: Any, nodes: Nodes, *_: Tensor | None) -> Tensor:
        ctx.nodes = nodes
        # `.data` keeps autograd from treating nodes that are added later as in-place changes to these rows.
        return nodes.rows[nodes.referents : len(nodes)].data

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        nodes: Nodes = ctx.nodes
        with torch.autocast(d_rows.device.type, enabled=False):
            log_softmax_backward = _sparse_log_softmax_backward if d_rows.is_sparse else _dense_log_softmax_backward
            used, d_logits = log_softmax_backward(nodes, d_rows)
            d_used_hidden, d_output_weight, d_output_bias = _output_backward(nodes, used, d_logits)

            d_hidden = nodes.hidden.new_zeros(nodes.referents + len(d_rows), nodes.hidden.shape[1])
            d_hidden.index_copy_(0, used, d_used_hidden)
            d_cell = torch.zeros_like(d_hidden)
            d_gates = _backprop_through_time(nodes, used, d_hidden, d_cell)
            d_embedding, d_weight_ih, d_bias = _input_backward(nodes, d_gates)
            d_weight_hh, d_visual_gates = _recurrent_backward(nodes, d_gates)
        return (
            None,
            d_hidden[: nodes.referents],
            d_cell[: nodes.referents],
            d_visual_gates,
            d_embedding,
            d_weight_ih,
            d_weight_hh,
            d_bias,
            d_bias.clone(),
            d_output_weight,
            d_output_bias,
        )


def _is_significant(norms: Tensor) -> Tensor:
    """Mark the gradient norms that are not lost in the rounding error of the largest. NaN counts as significant."""
    rounding_error = norms.max() * (torch.finfo(norms.dtype).eps / 2)
    return ~(norms <= rounding_error)


def _dense_log_softmax_backward(nodes: Nodes, d_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `[used]` nodes with a significant gradient, and the `[used, vocabulary]` gradient of their logits."""
    used_rows = _is_significant(torch.linalg.vector_norm(d_rows, 1, dim=1)).nonzero()[:, 0]
    used = used_rows + nodes.referents
    d_used = d_rows.index_select(0, used_rows)
    probabilities = nodes.rows.index_select(0, used).exp_()
    return used, d_used.addcmul_(probabilities, -d_used.sum(1, keepdim=True))


def _sparse_log_softmax_backward(nodes: Nodes, d_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Compute what `_dense_log_softmax_backward` does, from a sparse gradient whose entries may repeat."""
    rows, columns = d_rows._indices()
    values = d_rows._values()
    norms = values.new_zeros(len(d_rows)).index_add_(0, rows, values.abs())
    is_used = _is_significant(norms)
    used = is_used.nonzero()[:, 0] + nodes.referents
    totals = values.new_zeros(len(d_rows)).index_add_(0, rows, values)[is_used]
    d_logits = nodes.rows.index_select(0, used).exp_().mul_(-totals[:, None])

    is_kept = is_used[rows]
    place_among_used = is_used.cumsum(0) - 1
    flat_index = place_among_used[rows[is_kept]] * nodes.vocabulary_size + columns[is_kept]
    d_logits.view(-1).index_add_(0, flat_index, values[is_kept])
    return used, d_logits


def _output_backward(nodes: Nodes, used: Tensor, d_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the `used` nodes' hidden states, and of the output layer's weight and bias."""
    matmul = nodes.matmul
    d_bias = d_logits.sum(0)
    d_rows = matmul.rows(d_logits)
    outputs = nodes.apply_dropout(nodes.hidden.index_select(0, used), used)
    d_weight = matmul.outer_sum(d_rows, matmul.rows(outputs))
    d_hidden = nodes.apply_dropout(matmul(d_rows, nodes.output_weight), used)
    return d_hidden, d_weight, d_bias


def _group_by_position(nodes: Nodes, used: Tensor, count: int) -> list[Tensor]:
    """Group the `used` nodes and their ancestors, among the first `count` nodes, by position. The last comes first."""
    is_needed = used.new_zeros(count, dtype=torch.bool).index_fill_(0, used, True)
    positions = nodes.position[:count].clone()
    positions[: nodes.referents] = -1  # The initial states are in no group.
    levels = []
    for position in range(int(positions.max()), -1, -1):
        level = (is_needed & (positions == position)).nonzero()[:, 0]
        is_needed[nodes.parent[level]] = True
        levels.append(level)
    return levels


def _backprop_through_time(nodes: Nodes, used: Tensor, d_hidden: Tensor, d_cell: Tensor) -> _GateGradients:
    """Propagate `d_hidden` and `d_cell`, both `[nodes, hidden_size]`, back to the initial states in place."""
    matmul = nodes.matmul
    levels = _group_by_position(nodes, used, len(d_hidden))
    sibling_groups = [nodes.parent[level].unique(return_inverse=True) for level in levels]
    parents = torch.cat([level_parents for level_parents, _ in sibling_groups])
    tokens, token_index = nodes.token[torch.cat(levels)].unique(return_inverse=True)

    # Gate gradients are summed over nodes with the same token, and over siblings, before any matmul.
    gate_width = nodes.gates.shape[1]
    by_token = d_hidden.new_zeros(len(tokens), gate_width)
    by_parent = d_hidden.new_zeros(len(parents), gate_width)
    token_index_of_level = token_index.split([len(level) for level in levels])
    by_parent_of_level = by_parent.split([len(level_parents) for level_parents, _ in sibling_groups])
    for number, level in enumerate(levels):
        level_parents, parent_index = sibling_groups[number]
        d_gates = _cell_backward(nodes, level, d_hidden, d_cell)
        by_token.index_add_(0, token_index_of_level[number], d_gates)
        d_sibling_gates = by_parent_of_level[number].index_add_(0, parent_index, d_gates)
        d_hidden.index_add_(0, level_parents, matmul(matmul.rows(d_sibling_gates), nodes.hidden_weight))
    return _GateGradients(tokens, by_token, parents, by_parent)


def _cell_backward(nodes: Nodes, level: Tensor, d_hidden: Tensor, d_cell: Tensor) -> Tensor:
    """Return the `[level, 4 * hidden_size]` gradient of the gate pre-activations, and update the parents' `d_cell`."""
    parents = nodes.parent[level]
    gates = nodes.gates.index_select(0, level)
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, dim=1)
    tanh_cell = nodes.tanh_cell.index_select(0, level)
    d_new_hidden = d_hidden.index_select(0, level)
    d_new_cell = _tanh_backward(d_new_hidden * output_gate, tanh_cell).add_(d_cell.index_select(0, level))
    d_cell.index_add_(0, parents, d_new_cell * forget_gate)

    d_input_gate = d_new_cell * cell_gate
    d_cell_gate = d_new_cell * input_gate
    # The last two products reuse the memory of their first factor, which is not needed again.
    d_forget_gate = d_new_cell.mul_(nodes.cell.index_select(0, parents))
    d_output_gate = d_new_hidden.mul_(tanh_cell)

    # `gates` is a copy, so each gate can be overwritten with the gradient of its pre-activation.
    _sigmoid_backward(d_input_gate, input_gate, grad_input=input_gate)
    _sigmoid_backward(d_forget_gate, forget_gate, grad_input=forget_gate)
    _tanh_backward.grad_input(d_cell_gate, cell_gate, grad_input=cell_gate)
    _sigmoid_backward(d_output_gate, output_gate, grad_input=output_gate)
    return gates


def _input_backward(nodes: Nodes, d_gates: _GateGradients) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the word embeddings, of the LSTM's input weight and of either of its biases."""
    matmul = nodes.matmul
    embedding = nodes.decoder.embedding.weight
    d_bias = d_gates.by_token.sum(0)
    by_token = matmul.rows(d_gates.by_token)
    d_embedding = torch.zeros_like(embedding).index_copy_(0, d_gates.tokens, matmul(by_token, nodes.input_weight))
    d_weight = matmul.outer_sum(by_token, matmul.rows(embedding.index_select(0, d_gates.tokens)))
    return d_embedding, d_weight, d_bias


def _recurrent_backward(nodes: Nodes, d_gates: _GateGradients) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of the LSTM's recurrent weight, and of the visual gates if there are any."""
    matmul = nodes.matmul
    parent_hidden = nodes.hidden.index_select(0, d_gates.parents)
    d_weight = matmul.outer_sum(matmul.rows(d_gates.by_parent), matmul.rows(parent_hidden))
    if nodes.visual_gates is None:
        return d_weight, None
    referents = nodes.referent[d_gates.parents]
    return d_weight, torch.zeros_like(nodes.visual_gates).index_add_(0, referents, d_gates.by_parent)
