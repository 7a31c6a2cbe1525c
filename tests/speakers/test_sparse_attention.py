"""Attention over pairs equals torch's attention with a mask."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from refgen.speakers.transformer.attention import split_heads
from refgen.speakers.transformer.sparse_attention import Pairs, by_head

HEADS = 3


def attend(visible, queries, keys, values):
    pairs = Pairs(torch.arange(len(keys)).expand_as(visible), visible, len(keys), HEADS)
    return pairs.attend(queries, by_head(keys, HEADS), by_head(values, HEADS))


@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients_are_those_of_masked_attention(seed):
    torch.manual_seed(seed)
    query_count, key_count = torch.randint(1, 9, (2,)).tolist()
    visible = torch.rand(query_count, key_count) < 0.4
    visible[torch.arange(query_count), torch.randint(key_count, (query_count,))] = True
    scale = 1 if seed % 2 else 30  # Logits in the thousands would overflow without a shift.
    counts = (query_count, key_count, key_count)
    inputs = [(scale * torch.randn(count, 4 * HEADS, dtype=torch.float64)).requires_grad_() for count in counts]

    ours = attend(visible, *inputs)
    attended = scaled_dot_product_attention(*(split_heads(rows[None], HEADS) for rows in inputs), visible)
    theirs = attended[0].transpose(0, 1).flatten(1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(outputs.sin().sum(), inputs) for outputs in (ours, theirs)))


def test_a_query_that_sees_no_key_gets_zeros_and_passes_no_gradient():
    queries, keys, values = (torch.randn(2, HEADS, requires_grad=True) for _ in range(3))
    attended = attend(torch.tensor([[False, False], [True, False]]), queries, keys, values)
    assert attended.tolist() == [[0] * HEADS, values[0].tolist()]
    assert torch.autograd.grad(attended.sum(), values)[0].tolist() == [[1] * HEADS, [0] * HEADS]
