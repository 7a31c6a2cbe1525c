"""Products through oneDNN equal torch's own, in any layout of their operands."""

import copy

import pytest
import torch
from torch import nn

from refgen.features import products
from refgen.features.products import linear, product, speed_up_linear_layers

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def through_onednn(monkeypatch):
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 1)
    torch.manual_seed(0)


def layouts(rows, columns):
    return [torch.randn(rows, columns), torch.randn(columns, rows).T, torch.randn(rows, 2 * columns)[:, ::2]]


@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 3), (1, 4, 6), (6, 1, 1), (0, 3, 2)])
def test_a_product_is_right_for_transposed_and_strided_operands(m, k, n):
    bias = torch.randn(2 * n)[::2]
    for left in layouts(m, k):
        for right in layouts(k, n):
            expected = left.double() @ right.double() + bias
            torch.testing.assert_close(product(left, right, bias), expected.float())


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_linear_layer_has_torchs_gradients(has_bias):
    shapes = [(2, 5, 7), (3, 7), (3,)][: 2 + has_bias]
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    ours, theirs = linear(*arguments), nn.functional.linear(*arguments)
    assert type(ours.grad_fn.next_functions[0][0]).__name__ == "_LinearBackward"
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(outputs.sin().sum(), arguments) for outputs in (ours, theirs)))


def test_autocast_keeps_its_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(torch.randn(2, 3), torch.randn(4, 3)).dtype == torch.bfloat16


def test_the_copy_of_a_faster_model_uses_its_own_weights():
    model = nn.Sequential(nn.Linear(3, 2))
    speed_up_linear_layers(model)
    copied = copy.deepcopy(model)
    for weight in copied.parameters():
        nn.init.zeros_(weight)
    assert not copied(torch.ones(1, 3)).any()
    assert model(torch.ones(1, 3)).all()
