"""Wraps the vision side of a vision-language model as a backbone, which gives tokens for its language model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import roi_align

from refgen.data.records import Box
from refgen.errors import require
from refgen.features.attention import speed_up_attention
from refgen.features.backbones import Embedded
from refgen.features.cache import PATCHES, REGION_PATCHES
from refgen.features.drawing import draw_box
from refgen.features.images import whole_view
from refgen.features.names import BackboneName
from refgen.features.networks import TorchBackbone, weights_digest
from refgen.speakers.pretrained.families import FAMILIES, load_vision_language

_REGION_GRID = 4
_LINE_WIDTH = 0.012
"""The red box's line, as a share of the side that the tower sees."""
_PASSES_AT_ONCE_ON_A_GPU = 32
_VIEW = np.dtype([("pixels", object), ("pooled", bool), ("corners", np.float32, 4)])
"""A view's pixels, which a photo's views may share, whether to pool its box from them, and that box as fractions."""


class VisionLanguageNetwork(TorchBackbone):
    """Computes a region's tokens from the one pass over its photo or, for `NAME+box`, from a pass with a red box.

    A view's features are the mean of its tokens.

    Args:
        name: The backbone's name.
        folder: The folder of the photos.
        weights: The backbone weights, to load in place of the published ones.
        device: Where to compute.
        size: The side of the square that the tower sees. It can only be the model's own.
        grid: How many tokens across to keep of a whole photo. The default is all of them.
    """

    def __init__(
        self, name: str, folder: Path, weights: Path | None, device: str, size: int | None, grid: int | None
    ) -> None:
        model, processor = load_vision_language(str(weights or name))
        vision_config = model.config.vision_config
        side = vision_config.image_size
        require(size in (None, side), f"--size is {size}, and {name} only sees at {side} pixels. Leave it out.")
        speed_up_attention(model)
        self._family = FAMILIES[model.config.model_type](model).float().eval()
        self._red_box = BackboneName.parse(name).red_box
        across = side // vision_config.patch_size // self._family.merge
        require(grid is None or 0 < grid <= across, f"--grid is {grid}. For {name} it must be from 1 to {across}.")

        mean = processor.image_processor.image_mean
        deviation = processor.image_processor.image_std
        super().__init__(folder, side, mean, deviation, device, grid or across)
        self.name = name
        self.weights = weights
        self.region_grid = across if self._red_box else _REGION_GRID
        self.fingerprint = weights_digest(self._family, (side, self.grid, self._red_box, list(mean), list(deviation)))
        self._family.to(self.device)

    def views(self, image: Image.Image, boxes: Sequence[Box | None]) -> np.ndarray:
        """Prepare a view of `image` for each box, where None is the whole photo. Returns `[boxes]` records."""
        pixels = whole_view(image, self.side)
        views = np.zeros(len(boxes), _VIEW)
        for row, box in enumerate(boxes):
            x, y, width, height = box or (0, 0, *image.size)
            corners = (np.array([x, y, x + width, y + height]) / np.tile(image.size, 2)).clip(0, 1)
            if box is None:
                views[row] = (pixels, False, corners)
            elif self._red_box:
                views[row] = (_with_red_box(pixels, corners), False, corners)
            else:
                views[row] = (pixels, True, corners)
        return views

    def embed(self, inputs: np.ndarray) -> np.ndarray:
        """Compute the `[views, width]` features of what `views` gave."""
        return np.stack([tokens.mean(0).numpy() for tokens in self._tokens(inputs)])

    def embed_views(self, inputs: np.ndarray, whole: np.ndarray) -> Embedded:
        """Compute the `[views, width]` features, and the blocks of the photos' tokens and of the regions'.

        Args:
            inputs: What `views` gave.
            whole: `[views]`: true for a whole photo, and false for a region.
        """
        features = []
        blocks: dict[str, list[Tensor]] = {PATCHES: [], REGION_PATCHES: []}
        for tokens, is_whole in zip(self._tokens(inputs), whole, strict=True):
            features.append(tokens.mean(0).numpy())
            if is_whole:
                blocks[PATCHES].append(pool_tokens(tokens, self.grid))
            else:
                blocks[REGION_PATCHES].append(tokens)
        return np.stack(features), {name: torch.stack(rows).numpy() for name, rows in blocks.items() if rows}

    @torch.inference_mode()
    def _tokens(self, views: np.ndarray) -> Iterator[Tensor]:
        """Yield each view's `[tokens, width]`. The tower runs once for consecutive views of the same pixels."""
        passes = [list(group) for _, group in itertools.groupby(views, lambda view: id(view["pixels"]))]
        batch_size = 1 if self.device.type == "cpu" else _PASSES_AT_ONCE_ON_A_GPU
        for start in range(0, len(passes), batch_size):
            batch = passes[start : start + batch_size]
            pixels = torch.tensor(np.stack([pass_views[0]["pixels"] for pass_views in batch]))
            with self.mixed_precision():
                batch_patches = self._family.patches(self.normalised(pixels))
            for patches, pass_views in zip(batch_patches, batch, strict=True):
                for view in pass_views:
                    yield self._project_view(patches, view)

    def _project_view(self, patches: Tensor, view: np.ndarray) -> Tensor:
        """Turn the `[patches, channels]` of a view's pixels into the view's `[tokens, width]`, on the CPU."""
        if view["pooled"]:
            patches = _pool_region(patches, view["corners"], _REGION_GRID * self._family.merge)
        with self.mixed_precision():
            tokens = self._family.project(patches[None])
        return tokens[0].float().cpu()


def _as_feature_map(tokens: Tensor) -> Tensor:
    """Reshape a square of `[..., tokens, width]` to `[..., width, rows, columns]`."""
    across = math.isqrt(tokens.shape[-2])
    return tokens.float().mT.unflatten(-1, (across, -1))


def pool_tokens(tokens: Tensor, grid: int) -> Tensor:
    """Average a square of `[..., tokens, width]` down to `[..., grid², width]`."""
    return torch.nn.functional.adaptive_avg_pool2d(_as_feature_map(tokens), grid).flatten(-2).mT


def _pool_region(patches: Tensor, corners: np.ndarray, across: int) -> Tensor:
    """Resample the square of `[patches, channels]` between `corners`, which are fractions, to `[across², channels]`."""
    feature_map = _as_feature_map(patches)[None].contiguous()
    boxes = feature_map.new_tensor(corners)[None]
    pooled = roi_align(feature_map, [boxes], across, spatial_scale=feature_map.shape[-1], aligned=True)
    return pooled[0].flatten(1).T


def _with_red_box(pixels: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Draw a red box on a copy of square `pixels`, between `corners`, which are fractions."""
    image = Image.fromarray(pixels)
    # Whole pixels keep a rounding error in the width or height from moving an edge.
    left, top, right, bottom = (int(edge) for edge in (image.width - 1) * corners)
    line_width = max(1, round(_LINE_WIDTH * image.width))
    draw_box(image, (left, top, right - left, bottom - top), "red", line_width)
    return np.asarray(image)
