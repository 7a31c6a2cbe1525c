"""The LSTM decoder: its weights and a single time step."""

import torch
from torch import Tensor, nn

from refgen.features.products import linear
from refgen.speakers.precision import full_precision

State = tuple[Tensor, Tensor]
"""The LSTM's hidden state and cell state."""


def apply_gates(gates: Tensor, cell: Tensor | float) -> State:
    """Compute the next state from `[..., 4 * hidden_size]` gate pre-activations and the previous cell state."""
    input_gate, forget_gate, cell_gate, output_gate = full_precision(gates).chunk(4, dim=-1)
    new_cell = input_gate.sigmoid() * cell_gate.tanh() + forget_gate.sigmoid() * cell
    return output_gate.sigmoid() * new_cell.tanh(), new_cell


class Decoder(nn.Module):
    """The word embeddings, the LSTM and the output layer. An engine decides which states to compute with them.

    Args:
        vocabulary_size: The number of token ids.
        embedding_size: The width of a word embedding, and of a visual input that is fed once at t = 0.
        hidden_size: The width of the LSTM.
        visual_size: The width of a visual input that is fed at every step, or 0 if there is none.
    """

    def __init__(self, vocabulary_size: int, embedding_size: int, hidden_size: int, visual_size: int = 0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, embedding_size)
        self.lstm = nn.LSTMCell(embedding_size, hidden_size)
        self.output = nn.Linear(hidden_size, vocabulary_size)
        if visual_size:  # This layer acts as extra columns of the LSTM's input weights.
            self.visual = nn.Linear(visual_size, 4 * hidden_size, bias=False)

    def init_state(self, visual: Tensor) -> State:
        """Return the `[referents, hidden_size]` state after the `[referents, embedding_size]` input at t = 0."""
        # The previous state is zero, so the recurrent matmul is skipped.
        gates = linear(visual, self.lstm.weight_ih, self.lstm.bias_ih + self.lstm.bias_hh)
        return apply_gates(gates, 0)

    def visual_gates(self, visual: Tensor) -> Tensor:
        """Compute the `[referents, 4 * hidden_size]` term that `[referents, visual_size]` adds to the gates."""
        return full_precision(linear(visual, self.visual.weight))

    def word_gates(self) -> Tensor:
        """Compute the `[vocabulary, 4 * hidden_size]` term that each word adds to the gates."""
        return full_precision(nn.functional.linear(self.embedding.weight, self.lstm.weight_ih))

    def step(self, input_gates: Tensor, state: State) -> State:
        """Return the next `[rows, hidden_size]` state, given the input's `[rows, 4 * hidden_size]` gate terms."""
        lstm = self.lstm
        hidden, cell = state
        recurrent = full_precision(nn.functional.linear(hidden, lstm.weight_hh))
        if recurrent.device.type not in ("cuda", "meta"):
            return apply_gates(input_gates + recurrent + (lstm.bias_ih + lstm.bias_hh), cell)
        fused = torch.ops.aten._thnn_fused_lstm_cell  # the one kernel with which `nn.LSTMCell` applies its gates
        with torch.autocast("cuda", enabled=False):
            hidden, cell, _ = fused(input_gates, recurrent, cell, lstm.bias_ih, lstm.bias_hh)
        return hidden, cell

    def predict(self, hidden: Tensor) -> Tensor:
        """Turn `[..., hidden_size]` states into `[states, vocabulary]` log-probabilities."""
        return full_precision(self.output(hidden.flatten(0, -2))).log_softmax(-1)
