"""The CPU's faster attention equals the definition, and leaves a model's outputs as they were."""

from types import SimpleNamespace

import pytest
import torch

from refgen.features import attention
from refgen.features.attention import attend, speed_up_attention

hf = pytest.importorskip("transformers", minversion="5", reason="needs refgen[vlm]")


def by_definition(queries, keys, values, visible, scaling):
    keys, values = (one.repeat_interleave(queries.shape[1] // one.shape[1], 1).double() for one in (keys, values))
    scores = (scaling * queries.double() @ keys.mT).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ values).transpose(1, 2)


@pytest.mark.parametrize("length", [5, 192])  # The longer one goes head by head, if every key is visible.
@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize("hidden", ["nothing", "the future", "by a mask", "by a bias"])
def test_attention_equals_its_definition(length, key_heads, hidden):
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(2, heads, length, 8).bfloat16() for heads in (4, key_heads, key_heads))
    everything = torch.ones(2, 1, length, length, dtype=torch.bool)
    some = (torch.rand(everything.shape) < 0.5) | torch.eye(length, dtype=torch.bool)
    visible = {"nothing": everything, "the future": everything.tril()}.get(hidden, some)
    mask = {"by a mask": some, "by a bias": some.bfloat16().log()}.get(hidden)
    layer = SimpleNamespace(is_causal=hidden == "the future", num_key_value_groups=4 // key_heads)

    attended, _ = attend(layer, queries, keys, values, mask, scaling=0.25)

    assert attended.dtype == torch.bfloat16
    expected = by_definition(queries, keys, values, visible, 0.25)
    torch.testing.assert_close(attended.double(), expected, atol=0.02, rtol=0.01)


def test_a_model_with_a_part_that_has_no_fused_attention_is_left_alone(monkeypatch):
    monkeypatch.setattr(attention, "ONEDNN_IS_FASTER", True)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    text = hf.GptOssConfig(vocab_size=9, num_local_experts=2, num_key_value_heads=2, **sizes)
    model = hf.InternVLModel(hf.InternVLConfig(vision_config=sizes, text_config=text))
    speed_up_attention(model)
    assert model.config.text_config._attn_implementation == "eager"


def test_a_padded_language_model_keeps_its_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(attention, "ONEDNN_IS_FASTER", True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = hf.LlamaModel(hf.LlamaConfig(vocab_size=9, num_hidden_layers=1, initializer_range=0.3, **sizes)).bfloat16()
    ids = torch.randint(9, (2, 6))
    mask = torch.tensor([[1] * 6, [0] * 2 + [1] * 4])

    def outputs_and_gradient():
        outputs = model(ids, attention_mask=mask).last_hidden_state[mask.bool()]
        return outputs, *torch.autograd.grad(outputs[:, 0].sum(), model.layers[0].self_attn.q_proj.weight)

    expected = outputs_and_gradient()
    speed_up_attention(model)
    assert model.config._attn_implementation != "sdpa"
    torch.testing.assert_close(outputs_and_gradient(), expected, atol=0.05, rtol=0.02)
