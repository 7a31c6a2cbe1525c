"""The forward pass of the prefix tree. It steps the LSTM on new nodes and stores what the backward pass needs."""

import torch
from torch import Tensor

from refgen.speakers.lstm.decoder import Decoder, State
from refgen.speakers.precision import Matmul

_NODES_PER_REFERENT = 32  # This sets the initial capacity. The tables double when they are full.
_TABLES = ("parent", "token", "position", "referent", "gates", "cell", "tanh_cell", "hidden", "rows")


class Nodes:
    """Tables with one row per node. The first `referents` nodes are the decoder's initial states.

    A node is the LSTM's state after one prefix of one referent's sequences. No tensor here has a gradient:
    `tree_gradient.py` computes that from the tables.

    Args:
        decoder: The weights.
        state: The `[referents, hidden_size]` states before START.
        dropout_mask: `[referents, max_length, hidden_size]`, which multiplies the LSTM's outputs.
        visual_gates: `[referents, 4 * hidden_size]`, which is added to the gates at every step.
    """

    @torch.no_grad()
    def __init__(
        self, decoder: Decoder, state: State, dropout_mask: Tensor | None, visual_gates: Tensor | None
    ) -> None:
        self.decoder = decoder
        self.dropout_mask = dropout_mask
        self.visual_gates = None if visual_gates is None else visual_gates.detach()
        hidden, cell = state
        self.referents, width = hidden.shape
        self.vocabulary_size = decoder.output.out_features
        self.matmul = Matmul(hidden.device, hidden.dtype)
        self.input_weight = self.matmul.cast(decoder.lstm.weight_ih)
        self.hidden_weight = self.matmul.cast(decoder.lstm.weight_hh)
        self.output_weight = self.matmul.cast(decoder.output.weight)
        self._output_bias = self.matmul.cast(decoder.output.bias)

        capacity = self.referents * _NODES_PER_REFERENT
        self.parent = hidden.new_zeros(capacity, dtype=torch.long)
        self.token = torch.zeros_like(self.parent)  # the last token of the prefix
        self.position = torch.zeros_like(self.parent)  # of the token that the node predicts
        self.referent = torch.zeros_like(self.parent)
        self.gates = hidden.new_empty(capacity, 4 * width)  # after their sigmoid or tanh
        self.cell = hidden.new_empty(capacity, width)
        self.tanh_cell = hidden.new_empty(capacity, width)
        self.hidden = hidden.new_empty(capacity, width)
        self.rows = hidden.new_empty(capacity, self.vocabulary_size)  # the next token's log-probabilities

        self._count = self.referents
        self.referent[: self._count] = torch.arange(self._count)
        self.hidden[: self._count] = hidden
        self.cell[: self._count] = cell

        self._token_gates = hidden.new_empty(self.vocabulary_size, 4 * width)
        self._has_token_gates = hidden.new_zeros(self.vocabulary_size, dtype=torch.bool)

    def __len__(self) -> int:
        return self._count

    @torch.no_grad()
    def add(self, parents: Tensor, tokens: Tensor, position: int) -> None:
        """Append a node for each token, and compute its state and its log-probabilities.

        Args:
            parents: `[nodes]`: the node that each token follows. It is sorted, so siblings share a recurrent matmul.
            tokens: `[nodes]`.
            position: The position of the token that the new nodes predict.
        """
        new = self._reserve(len(parents))
        self.parent[new] = parents
        self.token[new] = tokens
        self.position[new] = position
        self.referent[new] = self.referent[parents]
        with torch.autocast(parents.device.type, enabled=False):
            gates = self._write_pre_activations(new, parents, tokens)
            hidden = self._write_states(new, parents, gates)
            outputs = self.matmul.rows(self.apply_dropout(hidden, new))
            logits = self.matmul(outputs, self.output_weight.T, self._output_bias)
            torch.log_softmax(logits, 1, out=self.rows[new])

    def _write_pre_activations(self, new: slice, parents: Tensor, tokens: Tensor) -> Tensor:
        """Write the sum of the input and recurrent terms into the new rows of `gates`, and return those rows."""
        distinct_parents, parent_index = parents.unique_consecutive(return_inverse=True)
        parent_hidden = self.matmul.rows(self.hidden.index_select(0, distinct_parents))
        recurrent = self.matmul(parent_hidden, self.hidden_weight.T)
        if self.visual_gates is not None:
            recurrent += self.visual_gates.index_select(0, self.referent[distinct_parents])
        gates = torch.index_select(self._gates_by_token(tokens), 0, tokens, out=self.gates[new])
        gates += recurrent.index_select(0, parent_index)
        return gates

    def _write_states(self, new: slice, parents: Tensor, gates: Tensor) -> Tensor:
        """Activate `gates` in place, write the new rows of `cell` and `hidden`, and return the latter."""
        input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, dim=1)
        for gate in (input_gate, forget_gate, output_gate):
            gate.sigmoid_()
        _tanh(cell_gate, out=cell_gate)
        cell = torch.mul(forget_gate, self.cell.index_select(0, parents), out=self.cell[new])
        cell.addcmul_(input_gate, cell_gate)
        return torch.mul(_tanh(cell, out=self.tanh_cell[new]), output_gate, out=self.hidden[new])

    def apply_dropout(self, values: Tensor, nodes: Tensor | slice) -> Tensor:
        """Multiply `[nodes, hidden_size]` values by the dropout masks of `nodes`."""
        if self.dropout_mask is None:
            return values
        return values * self.dropout_mask[self.referent[nodes], self.position[nodes]]

    def _gates_by_token(self, tokens: Tensor) -> Tensor:
        """Return the `[vocabulary, 4 * hidden_size]` input terms of the gates, computing any that `tokens` lack."""
        missing = tokens[~self._has_token_gates[tokens]].unique()
        if len(missing):
            lstm = self.decoder.lstm
            embedded = self.decoder.embedding.weight.index_select(0, missing)
            gates = self.matmul(self.matmul.rows(embedded), self.input_weight.T)
            self._token_gates.index_copy_(0, missing, gates.add_(lstm.bias_ih + lstm.bias_hh))
            self._has_token_gates[missing] = True
        return self._token_gates

    def _reserve(self, count: int) -> slice:
        """Return the rows of the next `count` nodes, enlarging the tables if they are too small."""
        new = slice(self._count, self._count + count)
        if new.stop > len(self.parent):
            for name in _TABLES:
                table = getattr(self, name)
                larger = table.new_empty(2 * new.stop, *table.shape[1:])
                larger[: new.start] = table[: new.start]
                setattr(self, name, larger)
        self._count = new.stop
        return new


def _tanh(values: Tensor, out: Tensor) -> Tensor:
    """Compute tanh as 2·sigmoid(2x) − 1, which a CPU does several times faster."""
    return torch.mul(values, 2, out=out).sigmoid_().mul_(2).sub_(1)
