"""What the listeners that stand on a Hugging Face model have in common."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from refgen.data.dataset import Dataset
from refgen.data.scenes import Scene
from refgen.features.products import speed_up_linear_layers
from refgen.listeners.base import Listener
from refgen.speakers.precision import no_autocast

_MOST_CACHED = 2**18
"""So many embeddings of 768 floats take 800 MB."""


class BoundedCache(dict[Hashable, Any]):
    """A dictionary that starts afresh when it is full, since a long training makes up new texts without end."""

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if len(self) >= _MOST_CACHED:
            self.clear()
        super().__setitem__(key, value)


class PretrainedListener(Listener, nn.Module):
    """A frozen model in float32, which keeps what it has computed of a data set's photos.

    A cached value must not depend on what else was in its batch, not even in its rounding. A resumed run starts with
    empty caches, and has to get the same rewards.

    Args:
        model: A model of transformers.
        processor: Its processor.
    """

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.model: Any = model.to(torch.float32).eval().requires_grad_(False)
        speed_up_linear_layers(self.model)
        self.processor = processor
        self._text_cache = BoundedCache()
        self._photo_cache = BoundedCache()
        self._cached_dataset: Dataset | None = None

    def turn_to(self, dataset: Dataset | None) -> None:
        """Forget the photos of any other data set."""
        if dataset is None or dataset is not self._cached_dataset:
            self._photo_cache.clear()
            self._cached_dataset = dataset

    @staticmethod
    def _scene_key(scene: Scene) -> Hashable:
        """Identify a data set's scene without decoding its photo. Any other scene gets a key that never recurs."""
        return (scene.object_ids, scene.boxes) if scene.object_ids else object()

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Compute without gradients and in float32, whatever the precision of the training around it."""
        with torch.no_grad(), no_autocast(self.model.device):
            yield

    @cached_property
    def _text_length(self) -> int:
        return self.model.config.text_config.max_position_embeddings

    def _embed_text(self, text: str, towers: Any) -> Tensor:
        """Embed a text with the text tower of `towers`, as a `[width]` unit vector on the CPU."""
        if text not in self._text_cache:
            # SigLIP reads the last position, so it needs the full padding that it was trained with.
            tokens = self.processor.tokenizer(
                [text], padding="max_length", max_length=self._text_length, truncation=True, return_tensors="pt"
            )
            embedding = pooled(towers.get_text_features(**tokens.to(self.model.device)))
            self._text_cache[text] = nn.functional.normalize(embedding, dim=-1)[0].cpu()
        return self._text_cache[text]


def pooled(features: Any) -> Tensor:
    """Take the `[rows, width]` embeddings from a tower's output, which is a bare tensor before transformers 5."""
    return features if isinstance(features, Tensor) else features.pooler_output
