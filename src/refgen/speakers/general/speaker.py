"""The general speaker: a frozen image-text-to-text model that reads the photos itself, with LoRA."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from refgen.batches.blocks import PIXELS
from refgen.batches.pixels import unpack_photos
from refgen.errors import explain_errors, require
from refgen.features.attention import speed_up_attention
from refgen.features.hub import load_config, load_whole
from refgen.features.model_files import base_of, model_digest
from refgen.features.products import speed_up_linear_layers
from refgen.files import digest
from refgen.speakers.base import Speaker
from refgen.speakers.general.adapters import language_layers, load_adapter
from refgen.speakers.general.caches import checkpoint_layers
from refgen.speakers.general.context import Context
from refgen.speakers.general.conventions import TESTED_FAMILIES, convention_of
from refgen.speakers.general.head import Head
from refgen.speakers.general.probe import probe
from refgen.speakers.general.prompting import Prompter
from refgen.speakers.general.showing import Corners
from refgen.speakers.general.unrolling import Continuations
from refgen.speakers.pretrained.config import PretrainedConfig, Show
from refgen.speakers.pretrained.frozen import add_lora, keep_frozen_out_of_checkpoints, load_frozen
from refgen.speakers.unrolling import Unrolling
from refgen.text import Vocabulary


class GeneralSpeaker(Speaker[PretrainedConfig]):
    """The pretrained speaker when `config.show` is set. Its `state_dict` holds the adapter, and a digest of the rest.

    If `config.model` is an adapter, that very adapter is tuned, whatever `lora_rank` says.
    """

    tokenizer: Prompter
    banned: Tensor
    ends: Tensor
    ordinary: Tensor
    sequences_per_batch = 8

    @classmethod
    def feature_blocks(cls, config: PretrainedConfig) -> Sequence[str]:
        """Name the photo's pixels and the target's place on them."""
        return PIXELS

    @classmethod
    def check(cls, config: PretrainedConfig) -> None:
        """Refuse to train without LoRA."""
        config.require_lora()

    @classmethod
    def make_tokenizer(cls, config: PretrainedConfig, vocabulary: Vocabulary | None = None) -> Prompter:
        """Load the model's own tokens and processor. The training words play no role."""
        require(config.model, "speaker.model is not set. Give the name or the folder of a vision-language model.")
        is_tuned = config.lora_rank > 0
        return Prompter(str(config.model), config.max_length, config.show or "box", config.prompt, is_tuned)

    def build(self) -> None:
        """Load the frozen model, and add the adapter."""
        config = self.config
        source = str(config.model)
        self.tokenizer = self.make_tokenizer(config)
        for name in ("banned", "ends", "ordinary"):
            self.register_buffer(name, torch.tensor(getattr(self.tokenizer, name), dtype=torch.long), persistent=False)

        fingerprint = digest(model_digest(source), self.tokenizer.fingerprint, self.tokenizer.picture_settings())
        self.frozen_dtype = getattr(torch, config.frozen_precision or "float32")
        self.model: Any = load_frozen(("whole", source, self.frozen_dtype), self._load_model)
        if config.lora_rank and not base_of(source):
            add_lora(self.model, list(language_layers(self.model)), config.lora_rank)
        speed_up_linear_layers(self.model)
        if config.gradient_checkpointing:
            checkpoint_layers(self.model)
        keep_frozen_out_of_checkpoints(self, "model", fingerprint)
        self.train()
        if self.model.config.model_type in TESTED_FAMILIES:
            speed_up_attention(self.model)  # Some other families act on the name of their attention.
        else:
            probe(self)

    def _load_model(self) -> Any:
        """Load the model with any adapter that it comes with. Some, such as OLoRA's, write to the frozen weights."""
        source = str(self.config.model)
        base = base_of(source)
        model = load_whole("AutoModelForImageTextToText", base or source, dtype=self.frozen_dtype)
        model.requires_grad_(False)
        if base:
            load_adapter(model, source)
        return model

    def train(self, mode: bool = True) -> "GeneralSpeaker":
        """Leave the model in evaluation mode, since its dropout would differ between sampling and scoring."""
        super().train(mode)
        self.model.eval()
        return self

    def inputs(self, photos: Sequence[Image.Image], corners: Sequence[Corners]) -> dict[str, Any]:
        """Make the arguments of the model's forward pass or of `generate`, up to where the answers begin."""
        device = self.ordinary.device
        inputs = dict(self.tokenizer.inputs(photos, corners).to(device, self.frozen_dtype))
        if self.model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([self.tokenizer.decoder_start] * len(photos), device=device)
        return inputs

    def unroll_photos(self, photos: Sequence[Image.Image], corners: Sequence[Corners]) -> Unrolling:
        """Run the model on each referent's RGB photo and prompt, given the corners of its box as fractions."""
        prompts = Context.prefill(self.model, self.inputs(photos, corners))
        return Continuations(prompts, Head(self.model, self.banned, self.ends, self.ordinary), self.config.max_length)

    def unroll(self, features: dict[str, Tensor], expected: Tensor | None = None) -> Unrolling:
        """Run the model on a batch's photos and prompts, as `Speaker.unroll` describes."""
        return self.unroll_photos(*unpack_photos(features))


def check_model(model: str, show: Show, prompt: str | None = None) -> None:
    """Refuse, without loading its weights, a model that cannot be asked about a photo."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    config = load_config(model)
    family = config.model_type
    fix = "Use a chat model that sees photos, such as Qwen3-VL, Gemma 3, InternVL or SmolVLM2."
    require(
        family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and hasattr(config, "text_config"),
        f"{model} is a {family} model, which does not answer about photos. {fix}",
    )
    require(
        not config.is_encoder_decoder or convention_of(family).task,
        f"{model} is a {family} model, and of those with an encoder and a decoder refgen runs Florence-2 alone. {fix}",
    )
    with explain_errors(f"refgen cannot show a photo to {model}, a {family} model", fix):
        Prompter(model, 1, show, prompt).inputs([Image.new("RGB", (96, 64))], [(0.25, 0.25, 0.75, 0.75)])
