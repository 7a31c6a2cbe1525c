"""The transformer's encoder, which turns feature blocks into tokens."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, layer_norm, normalize, pad

from refgen.batches.blocks import FROM_BACKBONE, LABELS
from refgen.features.products import linear
from refgen.speakers.geometry import GEOMETRY_WIDTH, relative_geometry
from refgen.speakers.transformer.attention import attention, split_heads
from refgen.speakers.transformer.config import TransformerConfig
from refgen.speakers.transformer.layout import Layout, packed_rows
from refgen.speakers.transformer.sparse_attention import Pairs, by_head

_NOT_PROJECTED = ("location", "object_locations", "object_mask")
_TARGET, _PHOTO, _OTHER_OBJECT = range(3)


class EncodedScene(NamedTuple):
    """The tokens that the decoder attends to."""

    tokens: Tensor
    """`[referents, 2 + objects, width]`: the target, the whole photo and the other objects."""
    mask: Tensor
    """`[referents, 2 + objects]`: true for the tokens that are not padding."""
    patches: Tensor | None
    """`[referents, patches, width]`."""
    layout: Layout
    """The tokens that were computed."""


class SceneEncoder(nn.Module):
    """Makes each token the sum of its blocks' projections and its geometry, and lets them attend to each other.

    A token's place is five numbers: its box as fractions of the photo, and 1 if it has the target's category.

    Args:
        config: The `speaker` settings.
        widths: The last dimension of each block.
    """

    def __init__(self, config: TransformerConfig, widths: dict[str, int]) -> None:
        super().__init__()
        self.config = config
        width = config.embedding_size
        self.inputs = nn.ParameterDict()
        for name, block_width in widths.items():
            if name not in _NOT_PROJECTED:
                self.inputs[name] = nn.Linear(block_width, width).weight
        self.roles = nn.Parameter(0.1 * torch.randn(3, width))  # the target, the whole photo, another object
        self.geometry = nn.Sequential(nn.Linear(GEOMETRY_WIDTH, width), nn.GELU(), nn.Linear(width, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, config.heads, config.hidden_size, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(config.encoder_layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, features: dict[str, Tensor], skip_padding: bool = False) -> EncodedScene:
        """Encode the blocks of a batch, each of which has a row for each referent.

        Args:
            features: The blocks.
            skip_padding: Compute only the tokens that exist. Shapes then depend on the batch's values.
        """
        target_box = features["location"][:, None, :4].to(self.roles.dtype)
        contents = self._embed_contents(features)
        places, mask = self._places_and_mask(features, target_box)
        tokens = dropout(contents + self._embed_places(places, target_box), self.config.dropout, self.training)
        layout, attend = self._layout_and_attention(mask, skip_padding)
        nodes = layout.to_nodes(tokens)
        for layer in self.layers:
            nodes = _run_layer(layer, nodes, attend)
        patches = self._embed_patches(features, target_box) if "patches" in self.inputs else None
        return EncodedScene(layout.to_grid(self.norm(nodes)), mask, patches, layout)

    def _layout_and_attention(self, mask: Tensor, skip_padding: bool) -> tuple[Layout, Callable[[Tensor], Tensor]]:
        """Choose the tokens to compute, and the function with which those of one referent attend to each other."""
        referents, slots = mask.shape
        heads = self.config.heads
        if not skip_padding:
            return Layout(referents, slots), partial(_attend_on_grid, mask, heads)
        layout = Layout(referents, slots, mask.flatten().nonzero()[:, 0]).with_spare_rows()
        rows = layout.spread(packed_rows(mask))
        return layout, partial(_attend_in_pairs, Pairs(rows, layout.spread(mask), len(rows), heads))

    def _embed_contents(self, features: dict[str, Tensor]) -> Tensor:
        """Embed what the target, the photo and the other objects look like, as `[referents, 2 + objects, width]`."""
        target = self._project(features, "region", "region_label", *self.config.neighbour_blocks) + self.roles[_TARGET]
        photo = self._project(features, "image", "image_labels") + self.roles[_PHOTO]
        contents = [target[:, None], photo[:, None]]
        if "objects" in self.inputs:
            contents.append(self._project(features, "objects", "object_labels") + self.roles[_OTHER_OBJECT])
        return torch.cat(contents, dim=1)

    def _places_and_mask(self, features: dict[str, Tensor], target_box: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `[referents, 2 + objects, 5]` places of those tokens, and the mask of those that exist."""
        photo_box = _grid_cells(1, like=target_box).expand_as(target_box)
        places = [pad(target_box, (0, 1), value=1), pad(photo_box, (0, 1), value=0)]
        mask = torch.ones(len(target_box), 2, dtype=torch.bool, device=target_box.device)
        if "objects" in self.inputs:
            locations = features["object_locations"].to(target_box.dtype)
            places.append(torch.cat([locations[..., :4], locations[..., 5:]], dim=-1))  # Column 4 is the area.
            mask = torch.cat([mask, features["object_mask"]], dim=1)
        return torch.cat(places, dim=1), mask

    def _embed_places(self, places: Tensor, target_box: Tensor) -> Tensor:
        return self.geometry(relative_geometry(places[..., :4], target_box, places[..., 4:]))

    def _embed_patches(self, features: dict[str, Tensor], target_box: Tensor) -> Tensor:
        cells = _grid_cells(features["patches"].shape[1], like=target_box)
        places = pad(cells, (0, 1), value=0).expand(len(target_box), -1, -1)
        patches = self._project(features, "patches") + self._embed_places(places, target_box)
        return layer_norm(patches, patches.shape[-1:])

    def _project(self, features: dict[str, Tensor], *names: str) -> Tensor:
        """Sum the projections of those of the named blocks that the speaker takes."""
        projections = [self._project_block(name, features[name]) for name in names if name in self.inputs]
        return sum(projections[1:], start=projections[0])

    def _project_block(self, name: str, block: Tensor) -> Tensor:
        block = self.config.feature_scale * normalize(block.to(self.roles.dtype), dim=-1)
        if name in FROM_BACKBONE or name in LABELS:
            block = dropout(block, self.config.visual_dropout or 0, self.training)
        return linear(block, self.inputs[name])


def _run_layer(layer: Any, nodes: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """Compute what an `nn.TransformerEncoderLayer` does. `attend` takes the queries, keys and values side by side."""
    weights = layer.self_attn
    nodes = nodes + weights.out_proj(attend(linear(layer.norm1(nodes), weights.in_proj_weight, weights.in_proj_bias)))
    return nodes + layer.linear2(layer.linear1(layer.norm2(nodes)).relu())


def _attend_on_grid(mask: Tensor, heads: int, projected: Tensor) -> Tensor:
    queries, keys, values = (split_heads(third, heads) for third in projected.unflatten(0, mask.shape).chunk(3, -1))
    return attention(queries, keys, values, mask[:, None, None]).transpose(1, 2).flatten(2).flatten(0, 1)


def _attend_in_pairs(pairs: Pairs, projected: Tensor) -> Tensor:
    queries, keys, values = projected.chunk(3, -1)
    return pairs.attend(queries, by_head(keys, pairs.heads), by_head(values, pairs.heads))


def _grid_cells(count: int, like: Tensor) -> Tensor:
    """Return the `[count, 4]` boxes of a square grid's cells, row by row, with the type and device of `like`."""
    across = math.isqrt(count)
    numbers = torch.arange(count, device=like.device)
    top_left = torch.stack([numbers % across, numbers // across], dim=1).to(like.dtype)
    return torch.cat([top_left, top_left + 1], dim=1) / across
