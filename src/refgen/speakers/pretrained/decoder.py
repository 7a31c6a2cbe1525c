"""Runs a Hugging Face language model on a tree of prefixes behind a prompt that is computed once.

The model sees all tokens of a batch as one row with no padding. It calls refgen for its attention, which lays the
tokens out by referent and keeps the keys and values.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from refgen.files import digest
from refgen.speakers.precision import full_precision
from refgen.speakers.pretrained.head import Head, HiddenScored
from refgen.speakers.pretrained.subwords import Subwords
from refgen.speakers.transformer.attention import attention, split_heads
from refgen.speakers.transformer.cached_unrolling import CachedUnrolling
from refgen.speakers.transformer.layout import Layout, SelfAttention
from refgen.speakers.transformer.merged_prefixes import merge_prefixes
from refgen.speakers.unrolling import Scored
from refgen.text import FIRST_WORD

LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3")
"""The `model_type`s with plain rotary attention. A prompt and an answer are shorter than any of their windows."""
_ATTENTION = "refgen"


class Prompt(NamedTuple):
    """All that an answer needs of its referent's prompt."""

    target: Tensor
    """`[referents, width]`: the embedding of the prompt's last token, which stands for START."""
    layers: dict[int, tuple[Tensor, Tensor]]
    """Each layer's keys and values of the tokens before it, `[referents, heads, slots, head_size]`."""
    mask: Tensor
    """`[referents, slots]`: false for padding."""


def _attention_hook(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *_: Any,
    layout: Layout,
    attend: SelfAttention,
    **__: Any,
) -> tuple[Tensor, None]:
    """Attend as `transformers` asks, with `[1, heads, nodes, head_size]` queries, keys and values."""

    def to_grid(tensor: Tensor) -> Tensor:
        nodes = tensor[0].transpose(0, 1).flatten(1)
        return split_heads(layout.to_grid(nodes), heads=tensor.shape[1])

    attended = attend(module.layer_idx, to_grid(queries), to_grid(keys), to_grid(values))
    return layout.to_nodes(attended.transpose(1, 2))[None], None


def _grouped_attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Attend where several heads of queries share a head of keys. `visible` is `[referents, queries, keys]`."""
    referents, query_heads, _, head_size = queries.shape
    key_heads = keys.shape[1]
    # The queries of heads that share their keys are put one behind the other, so that no key is copied.
    grouped_queries = queries.reshape(referents, key_heads, -1, head_size)
    grouped_visible = visible.repeat(1, query_heads // key_heads, 1)
    return attention(grouped_queries, keys, values, grouped_visible[:, None]).reshape(queries.shape)


class Decoder(nn.Module):
    """A language model whose attention refgen computes, and its output layer.

    Args:
        model: The language model of `transformers`, without its output layer.
        output_weight: That layer's `[the model's ids, width]` weight.
        tokenizer: The model's tokens.
    """

    model_ids: Tensor
    """`[vocabulary]`: the model's id for each of refgen's. The special ids have an arbitrary one."""

    def __init__(self, model: Any, output_weight: Tensor, tokenizer: Subwords) -> None:
        from transformers import AttentionInterface

        super().__init__()
        AttentionInterface.register(_ATTENTION, _attention_hook)
        model.set_attn_implementation(_ATTENTION)
        self.model = model
        weights = [*model.parameters(), output_weight]
        self.weight_digests = [digest(weight.detach().float().numpy().tobytes()) for weight in weights]
        """Identify the weights as they were published, whatever precision they are later held in."""
        self.head = Head(output_weight, tokenizer)
        self.register_buffer("model_ids", torch.tensor([0] * FIRST_WORD + tokenizer.ordinary), persistent=False)

    @cached_property
    def is_sharded(self) -> bool:
        """Whether FSDP shards the weights, so that every rank must run the model equally often."""
        return any(isinstance(layer, FSDPModule) for layer in self.model.modules())

    def embed(self, model_ids: Tensor) -> Tensor:
        """Look up the `[..., width]` embeddings of the model's own `[...]` ids."""
        return self.model.get_input_embeddings()(model_ids)

    def _run(self, inputs: Tensor, positions: Tensor, layout: Layout, attend: SelfAttention) -> Tensor:
        """Run the model on `[nodes, width]` embeddings. It passes `layout` and `attend` on to `_attention_hook`."""
        inputs = inputs.to(self.model.get_input_embeddings().weight.dtype)
        outputs = self.model(
            inputs_embeds=inputs[None], position_ids=positions[None], use_cache=False, layout=layout, attend=attend
        )
        return outputs.last_hidden_state[0]

    def prefill(self, embeddings: Tensor, mask: Tensor) -> Prompt:
        """Run the prompts up to, but without, their last token, and keep their keys and values.

        Args:
            embeddings: `[referents, slots, width]`, padded on the left.
            mask: `[referents, slots]`: false for padding.
        """
        prompt = Prompt(target=embeddings[:, -1], layers={}, mask=mask[:, :-1])
        referents, slots = prompt.mask.shape
        layout = Layout(referents, slots, prompt.mask.flatten().nonzero()[:, 0])
        itself = torch.eye(slots, dtype=torch.bool, device=mask.device)
        causal = torch.ones_like(itself).tril()
        visible = (prompt.mask[:, None] & causal) | itself  # A softmax over nothing is not finite.

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            prompt.layers.setdefault(layer, (keys, values))  # Gradient checkpointing comes here a second time.
            return _grouped_attention(queries, keys, values, visible)

        positions = layout.to_nodes(prompt.mask.cumsum(1) - 1)[:, 0]
        self._run(layout.to_nodes(embeddings[:, :-1]), positions, layout, attend)
        return prompt

    def forward(
        self, tokens: Tensor, positions: Tensor, layout: Layout, prompt: Prompt, attend: SelfAttention
    ) -> Tensor:
        """Compute the `[nodes, width]` hidden state after each node.

        Args:
            tokens: `[nodes]`: each node's last token, in refgen's ids.
            positions: The position of that token in the answer, as `[nodes]`, or as `[1]` if all have the same.
            layout: Which referent each node belongs to.
            prompt: What `prefill` gave.
            attend: Lets each node attend to its prompt and its own prefix.
        """
        inputs = self.embed(self.model_ids[tokens]).where(positions[:, None] > 0, layout.spread(prompt.target))
        prompt_lengths = layout.spread(prompt.mask.sum(1, keepdim=True))[:, 0]
        return self._run(inputs, prompt_lengths + positions, layout, attend)


class Answers(CachedUnrolling):
    """The unrolling of a pretrained model. Its sequences attend to their referent's prompt.

    It takes this file's `Decoder` and a `Prompt`, in place of the transformer's decoder and memory.
    """

    _decoder: Decoder  # type: ignore[assignment]
    _memory: Prompt  # type: ignore[assignment]

    def _layout(self, alive: Tensor) -> Layout | None:
        used = alive.flatten().nonzero()[:, 0]
        if not len(used) and self._decoder.is_sharded:  # Other ranks may go on, so one finished node is computed.
            used = used.new_zeros(1)
        return Layout(self.referents, alive.shape[1], used) if len(used) else None

    def _attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        prompt_keys, prompt_values = self._memory.layers[layer]
        prompt_visible = self._memory.mask[:, None].expand(-1, visible.shape[1], -1)
        return _grouped_attention(
            queries,
            torch.cat([prompt_keys, keys], dim=2),
            torch.cat([prompt_values, values], dim=2),
            torch.cat([prompt_visible, visible], dim=2),
        )

    def _rows(self, outputs: Tensor) -> Tensor:
        return self._decoder.head(outputs)

    def score(self, *sequences: Tensor) -> list[Scored]:
        """Score each `[referents, n, max_length]` tensor, with gradients, in one pass over the distinct prefixes."""
        tree = merge_prefixes(torch.cat(sequences, dim=1))
        visible = tree.visible_slots()

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return self._attend(layer, queries, keys, values, visible)

        outputs = self._decoder(tree.tokens, tree.positions, tree.layout, self._memory, attend)
        head = self._decoder.head
        hidden = full_precision(outputs)
        summary = head.apply_in_slices(head.summary, hidden)
        indexes = tree.node_index.split([tokens.shape[1] for tokens in sequences], dim=1)
        return [HiddenScored(head, hidden, summary, indexes[number], tokens) for number, tokens in enumerate(sequences)]
