"""The speaker's language model: its weights, and one textbook step."""

import torch
from torch import Tensor, nn

State = tuple[Tensor, Tensor]
"""The LSTM's hidden state and cell."""


def full_precision(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Decoder(nn.Module):
    def __init__(self, vocabulary_size: int, embedding_size: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, embedding_size)
        self.lstm = nn.LSTMCell(embedding_size, hidden_size)
        self.output = nn.Linear(hidden_size, vocabulary_size)

    def see(self, visual: Tensor) -> State:
        """The state after the visual input at t = 0. The state before it is zero, which spares a product."""
        gates = nn.functional.linear(visual, self.lstm.weight_ih, self.lstm.bias_ih + self.lstm.bias_hh)
        admit, _, content, emit = full_precision(gates).chunk(4, dim=-1)
        cell = admit.sigmoid() * content.tanh()
        return emit.sigmoid() * cell.tanh(), cell

    def hear(self, tokens: Tensor, state: State) -> State:
        """The state after `tokens`, of any shape."""
        hidden, cell = self.lstm(self.embedding(tokens.flatten()), (state[0].flatten(0, -2), state[1].flatten(0, -2)))
        return hidden.view(*tokens.shape, -1), cell.view(*tokens.shape, -1)

    def predict(self, hidden: Tensor) -> Tensor:
        """Log-probabilities, one row for each hidden state."""
        return full_precision(self.output(hidden.flatten(0, -2))).log_softmax(-1)
