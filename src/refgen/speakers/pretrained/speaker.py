"""The pretrained speaker: a frozen vision-language model, with LoRA on its language model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from refgen.batches import blocks
from refgen.errors import require
from refgen.features.backbones import DEFAULT_VISION_LANGUAGE_MODEL
from refgen.features.cache import PATCHES, PHOTO_GRID, REGION_PATCHES, FeatureCache
from refgen.features.choice import pixel_backbone
from refgen.features.hub import is_vision_language, load_config, pinned, reads_photos
from refgen.features.names import GENERAL, RED_BOX, BackboneName
from refgen.files import digest
from refgen.speakers.base import Speaker
from refgen.speakers.general.conventions import way_of_showing
from refgen.speakers.general.speaker import GeneralSpeaker, check_model
from refgen.speakers.pretrained.config import BOX, RED_BOX_PROMPT, PretrainedConfig
from refgen.speakers.pretrained.decoder import LANGUAGE_MODELS, Answers, Decoder
from refgen.speakers.pretrained.families import FAMILIES, load_vision_language
from refgen.speakers.pretrained.frozen import add_lora, import_peft, keep_frozen_out_of_checkpoints, load_frozen
from refgen.speakers.pretrained.geometry_token import GeometryToken
from refgen.speakers.pretrained.subwords import Subwords
from refgen.speakers.pretrained.tower import pool_tokens
from refgen.speakers.unrolling import Unrolling
from refgen.text import Vocabulary

REGION_PROMPT = "Which one?"


class PretrainedSpeaker(Speaker[PretrainedConfig]):
    """A chat model that is asked about the target. Its `state_dict` holds what trains, and a fingerprint of the rest.

    With `red_box`, the prompt shows the photo with the target's box drawn on it. Otherwise it shows a few tokens of
    the whole photo, the target's tokens and a `GeometryToken`.

    This class is the cached engine. Where the backbone caches nothing, `GeneralSpeaker` takes its place.
    """

    tokenizer: Subwords
    frozen_digest: Tensor
    """The fingerprint of the frozen weights, the tokens and the chat template, as bytes."""
    defaults: ClassVar = {
        "data.backbone": DEFAULT_VISION_LANGUAGE_MODEL,
        "data.batch_size": 16,
        "speaker.max_length": 16,
    }
    sequences_per_batch = 64

    @classmethod
    def variant(cls, config: PretrainedConfig) -> type[Speaker[Any]]:
        """Choose the general engine for a model that reads the photos itself."""
        return GeneralSpeaker if config.show else cls

    @classmethod
    def feature_blocks(cls, config: PretrainedConfig) -> Sequence[str]:
        """Name the target's tokens, and without a red box also the photo's and the default vectors."""
        if config.red_box:
            return [*blocks.BASIC, REGION_PATCHES]
        return [*super().feature_blocks(config), PATCHES, REGION_PATCHES]

    @classmethod
    def check(cls, config: PretrainedConfig) -> None:
        """Refuse to train without LoRA, or without the library for it."""
        super().check(config)
        config.require_lora()
        import_peft()

    @classmethod
    def check_backbone(cls, config: PretrainedConfig, name: str) -> None:
        """Refuse a backbone that is no vision-language model that refgen runs, and a prompt that it cannot take."""
        backbone = BackboneName.parse(name)
        require(
            backbone.is_hugging_face and is_vision_language(backbone, None),
            f"The pretrained speaker sees with its own vision tower, and the backbone is {name}. "
            f"Use an image-text-to-text model, such as {DEFAULT_VISION_LANGUAGE_MODEL}.",
        )
        model = config.model or backbone.model
        show = way_of_showing(backbone, model) if reads_photos(backbone) else None
        _require_shown_as(show, config)
        if show:
            check_model(model, show, config.prompt)
        else:
            _require_plain_attention(model)
            Subwords(model, config.max_length).check_prompt(config.prompt or "")

    @classmethod
    def for_features(cls, config: PretrainedConfig, cache: FeatureCache, earlier: dict[str, Any]) -> PretrainedConfig:
        """Fill in `model`, `red_box` and `show`, and refuse another model's features. See `Speaker.for_features`."""
        if not cache.has(REGION_PATCHES) and not cache.index_only:
            cls.check_backbone(config, cache.backbone)
        backbone = BackboneName.parse(cache.backbone)
        require(
            config.red_box in (None, backbone.red_box),
            f"speaker.red_box follows the features. Leave it out, and for a red box add {RED_BOX} to the backbone.",
        )
        earlier_model = earlier.get("speaker", {}).get("model")
        model = config.model or earlier_model or cache.weights or pinned(cache.backbone)
        require(
            not earlier or was_tuned_on(cache, earlier, model),
            f"The seed model was tuned on {earlier.get('backbone')}, and {cache.path} holds other features. "
            "Use the seed model's backbone.",
        )
        if config.model and config.model != backbone.model:
            require(
                _tower_fingerprint(config.model, cache, cache.grid) == cache.fingerprint,
                f"speaker.model is {model}, and {cache.path} was made with another vision tower or other weights. "
                "Leave it out, or give that model as the backbone.",
            )
        show = way_of_showing(backbone, model) if cache.index_only else None
        _require_shown_as(show, config)
        return replace(config, model=model, red_box=backbone.red_box, show=show)

    @classmethod
    def make_tokenizer(cls, config: PretrainedConfig, vocabulary: Vocabulary | None = None) -> Subwords:
        """Load the model's own tokens. The training words play no role."""
        require(config.model, "speaker.model is not set. Give the name or the folder of a vision-language model.")
        return Subwords(str(config.model), config.max_length, is_tuned=config.lora_rank > 0)

    def build(self) -> None:
        """Load the frozen language model, and add the layers that train."""
        config = self.config
        self.tokenizer = self.make_tokenizer(config)
        self.question = config.prompt or (RED_BOX_PROMPT if config.red_box else REGION_PROMPT)
        self.tokenizer.check_prompt(self.question)
        self.decoder = load_frozen(("decoder", config.model, config.frozen_precision), self._load_decoder)
        if config.gradient_checkpointing:
            _enable_gradient_checkpointing(self.decoder.model)
        if config.lora_rank:
            layers = [name for name, layer in self.decoder.model.named_modules() if isinstance(layer, nn.Linear)]
            add_lora(self.decoder.model, layers, config.lora_rank)
        token_width = self.decoder.head.ordinary.shape[1]
        require(
            self.widths.get(REGION_PATCHES, token_width) == token_width,
            f"{config.model} takes tokens {token_width} wide, and the features are not. Extract them with that model.",
        )
        self.geometry = None if config.red_box else GeometryToken(config, self.widths, token_width)
        fingerprint = digest(*self.decoder.weight_digests, self.tokenizer.fingerprint)
        keep_frozen_out_of_checkpoints(self, "decoder", fingerprint)
        self.train()  # `transformers` loads a model in evaluation mode.

    def _load_decoder(self) -> Decoder:
        _require_plain_attention(str(self.config.model))
        model, _ = load_vision_language(str(self.config.model))
        language_model = getattr(model.model, FAMILIES[model.config.model_type].language_model)
        decoder = Decoder(language_model, model.lm_head.weight, self.tokenizer)
        frozen_dtype = getattr(torch, self.config.frozen_precision or "float32")
        for weight in language_model.parameters():  # `to` on the model would round the rotary frequencies too.
            weight.data = weight.data.to(frozen_dtype)
        return decoder.requires_grad_(False)

    def block_weights(self) -> dict[str, list[Tensor]]:
        """Return the geometry token's projection of each vector block."""
        if not self.geometry:
            return {}
        return {name: [weight] for name, weight in self.geometry.inputs.items()}

    def visual_parameters(self) -> Iterable[nn.Parameter]:
        """Return the geometry token's weights."""
        return self.geometry.parameters() if self.geometry else ()

    def frozen_layers(self) -> list[nn.Module]:
        """Return the language model's linear layers, without LoRA's."""
        layers = self.decoder.model.modules()
        return [layer for layer in layers if isinstance(layer, nn.Linear) and not layer.weight.requires_grad]

    def prompts(self, features: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Embed the prompt of each referent of a batch.

        Returns:
            The `[referents, slots, width]` embeddings, padded on the left, and the `[referents, slots]` mask that is
            false for padding.
        """
        visual_tokens, shift = self._visual_tokens(features)
        boxes = (100 * features["location"][:, :4]).round().int().tolist()
        questions = [self.question.replace(BOX, str(box)) for box in boxes]
        chat_ids = {question: self.tokenizer.prompt(question) for question in set(questions)}
        prompts = []
        for question, tokens in zip(questions, visual_tokens, strict=True):
            ids_before, ids_after = chat_ids[question]
            before = self.decoder.embed(tokens.new_tensor(ids_before, dtype=torch.long))
            after = self.decoder.embed(tokens.new_tensor(ids_after, dtype=torch.long))
            prompts.append(torch.cat([before, tokens, after]))

        padded = nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        if shift is not None:
            padded = torch.cat([padded[:, :-1], padded[:, -1:] + shift[:, None]], dim=1)
        slots = padded.shape[1]
        padding = padded.new_tensor([slots - len(prompt) for prompt in prompts], dtype=torch.long)
        return padded, torch.arange(slots, device=padded.device) >= padding[:, None]

    def _visual_tokens(self, features: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """Return the `[referents, tokens, width]` that stand for the photo, and any shift of the last prompt token."""
        dtype = self.decoder.head.ordinary.dtype

        def with_dropout(tokens: Tensor) -> Tensor:
            return nn.functional.dropout(tokens.to(dtype), self.config.visual_dropout_rate, self.training)

        if not self.geometry:
            return with_dropout(features[REGION_PATCHES]), None
        photo = with_dropout(pool_tokens(features[PATCHES], PHOTO_GRID))
        region = with_dropout(features[REGION_PATCHES])
        geometry, shift = self.geometry(features)
        return torch.cat([photo, region, geometry[:, None].to(dtype)], dim=1), shift

    def unroll(self, features: dict[str, Tensor], expected: Tensor | None = None) -> Unrolling:
        """Run the language model on a batch's prompts, as `Speaker.unroll` describes."""
        embeddings, mask = self.prompts(features)
        prompt = self.decoder.prefill(embeddings, mask)
        return Answers(self.decoder, prompt, self.config.max_length)  # type: ignore[arg-type]


def _require_plain_attention(model: str) -> None:
    family = load_config(model).text_config.model_type
    require(
        family in LANGUAGE_MODELS,
        f"{model} is built on {family}, which the cached engine cannot run. Add {GENERAL} to the backbone's name.",
    )


def _require_shown_as(show: str | None, config: PretrainedConfig) -> None:
    require(
        config.show in (None, show),
        f"speaker.show follows the backbone. Leave it out, and add +box, +crop, +text or {GENERAL} to its name.",
    )


def was_tuned_on(cache: FeatureCache, earlier: dict[str, Any], model: str) -> bool:
    """Check that an `earlier` model's card names these features. One may have all patches, and the other 2×2."""
    if earlier["features"] == cache.fingerprint:
        return True
    earlier_grid = earlier["extraction"].get("grid")
    return (
        earlier["backbone"] == cache.backbone
        and {earlier_grid, cache.grid} == {None, PHOTO_GRID}  # Another grid would pool to other tokens.
        and _tower_fingerprint(model, cache, cache.grid) == cache.fingerprint
        and _tower_fingerprint(model, cache, earlier_grid) == earlier["features"]
    )


def _tower_fingerprint(model: str, cache: FeatureCache, grid: int | None) -> str:
    """Compute the fingerprint that `cache` would have if `model` had filled it, with another `grid`."""
    name = BackboneName.parse(model).with_suffix(BackboneName.parse(cache.backbone).suffix)
    return pixel_backbone(str(name), Path(), None, "cpu", cache.size, grid).fingerprint


def _enable_gradient_checkpointing(model: Any) -> None:
    # The last release of transformers for Python 3.10 has only the second name, which later releases deprecate.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
