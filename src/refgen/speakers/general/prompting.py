"""Turns photos and boxes into a model's inputs, with its own processor."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from PIL import Image

from refgen.errors import explain_errors, require
from refgen.speakers.general import showing
from refgen.speakers.general.conventions import convention_of
from refgen.speakers.pretrained.config import BOX, Show
from refgen.speakers.pretrained.subwords import Subwords

_TILING_OPTIONS = ("do_image_splitting", "crop_to_patches")
_SQUARE_TILES = ("idefics3", "smolvlm")


class Prompter(Subwords):
    """The tokens of a model's answers, and the inputs that ask for them.

    Args:
        model: A model's or an adapter's folder, or `OWNER/MODEL[@REVISION]`.
        max_length: The most tokens in an answer.
        show: How the target is shown.
        prompt: The question, in which `{box}` stands for the target's corners. By default the family's.
        is_tuned: As for `Subwords`.
    """

    def __init__(
        self, model: str, max_length: int, show: Show, prompt: str | None = None, is_tuned: bool = False
    ) -> None:
        super().__init__(model, max_length, is_tuned)
        self.show = show
        self.convention = convention_of(self.config.model_type)
        self.question = prompt or self.convention.prompt(show)
        if prompt and not self.convention.task:
            self.check_prompt(prompt)
        require(
            show != "text" or BOX in self.question,
            f"{model} is told of the target in text, and the prompt has no {BOX}. "
            "Put that where the box belongs, or add +box to the model's name to have a red box drawn.",
        )
        require(
            not self.chat("?").rstrip().endswith("<think>"),
            f"{model} begins each answer with its reasoning. Use the model's Instruct version.",
        )

        images = self.processor.image_processor
        self.options: dict[str, Any] = {name: False for name in _TILING_OPTIONS if hasattr(images, name)}
        """What the processor is called with, beside the pictures and the text."""
        self.side: int | None = None
        """The side of the square that photos are squashed to, if they are."""
        if self.config.model_type in _SQUARE_TILES:
            self.side = images.max_image_size["longest_edge"]
            self.options["do_resize"] = False  # It would enlarge the square, and then shrink it again.
        elif getattr(images, "do_center_crop", False):  # That would cut off a target near the edge.
            self.side = images.crop_size["height"]
        start_token = self.processor.tokenizer.bos_token
        if start_token and self.chat("?").startswith(start_token):
            self.options["add_special_tokens"] = False
        # An encoder counts its positions from the first slot, and a decoder goes on from the last.
        self.processor.tokenizer.padding_side = "right" if self.config.is_encoder_decoder else "left"
        self.processor.tokenizer.pad_token = self.processor.tokenizer.pad_token or self.processor.tokenizer.eos_token

    def chat(self, question: str, answer: str | None = None, pictures: int = 1, **variables: Any) -> str:
        """Write a chat as `Subwords.chat` does, without reasoning. A family with tasks gets the question alone."""
        if not convention_of(self.config.model_type).task:
            return super().chat(question, answer, pictures, enable_thinking=False, **variables)
        return f"{question}{self.processor.tokenizer.bos_token}{answer}" if answer else question

    def special_ids(self) -> set[int]:
        """Collect the ids that spell no text. Some models have their line breaks among the added tokens."""
        added = self.processor.tokenizer.added_tokens_decoder
        return super().special_ids() - {model_id for model_id, token in added.items() if str(token).isspace()}

    def find_ends(self, after_answer: str, special_ids: set[int]) -> list[int]:
        """List the ids that end an answer. Florence-2 may end its words by repeating the box."""
        ends = super().find_ends(after_answer, special_ids)
        if not convention_of(self.config.model_type).task:
            return ends
        added = self.processor.tokenizer.added_tokens_decoder
        return sorted({*ends, *(model_id for model_id, token in added.items() if str(token).startswith("<loc_"))})

    def encode(self, expression: str) -> list[int]:
        """Return refgen's ids of the tokens that the model would answer `expression` with, without END."""
        if not self.config.is_encoder_decoder:
            return super().encode(expression)
        return self.to_refgen_ids(self.model_ids(expression))

    @property
    def decoder_start(self) -> list[int]:
        """The model's ids that the decoder of an encoder-decoder model gets before an answer."""
        return [self.config.text_config.decoder_start_token_id, self.processor.tokenizer.bos_token_id]

    def greedy_decoding(self) -> Any:
        """Make the `GenerationConfig` with which `generate` follows refgen's rules, whatever the model's own says."""
        from transformers import GenerationConfig

        return GenerationConfig(
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            min_new_tokens=1,
            max_new_tokens=self._max_length,
            suppress_tokens=self.banned,
            eos_token_id=self.ends,
            pad_token_id=self.processor.tokenizer.pad_token_id,
        )

    def inputs(self, photos: Sequence[Image.Image], corners: Sequence[showing.Corners]) -> Any:
        """Run the processor on a batch, given each referent's photo and the corners of its box as fractions."""
        pictures = []
        texts = []
        for photo, target in zip(photos, corners, strict=True):
            shown = showing.pictures(photo, target, self.show, self.side)
            box = showing.box_text(target, self.convention.pattern, self.convention.scale, self._seen_size(shown[0]))
            pictures.append(shown)
            texts.append(self.chat(self.question.replace(BOX, box), pictures=len(shown)))
        images = [shown[0] for shown in pictures] if self.convention.task else pictures
        with _explain_refusal():
            return self.processor(images=images, text=texts, padding=True, return_tensors="pt", **self.options)

    def picture_settings(self) -> str:
        """Describe how the processor sizes and normalises a photo, by what it makes of a plain one."""
        plain = Image.new("RGB", (1024, 768), (64, 128, 192))
        with _explain_refusal():
            pixels = self.processor.image_processor(images=[plain], return_tensors="pt").get("pixel_values")
        return "" if pixels is None else f"{list(pixels.shape)} from {pixels.min():.1f} to {pixels.max():.1f}"

    def _seen_size(self, picture: Image.Image) -> tuple[int, int]:
        """Find the width and height that the processor resizes a picture to, if boxes are written in those pixels."""
        if self.convention.scale != "pixels" or BOX not in self.question:
            return picture.size
        images = self.processor.image_processor
        with _explain_refusal():
            _, rows, columns = images(images=[picture])["image_grid_thw"][0].tolist()
        return columns * images.patch_size, rows * images.patch_size


def _explain_refusal() -> AbstractContextManager[None]:
    return explain_errors("The model's processor refuses a photo", "Check its size and shape.", (ValueError,))
