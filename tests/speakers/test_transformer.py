"""What the transformer sees. Its decoder is compared with torch's own in the exact-gradient tests."""

import pytest
import torch

from refgen.batches.blocks import LABELS, OBJECTS
from refgen.batches.split import SplitTensors
from refgen.features.extract import add_unreferred, fill_cache
from refgen.speakers.geometry import relative_geometry
from refgen.speakers.transformer.scene_encoder import _run_layer
from refgen.text import Vocabulary
from support import tiny_speaker, world
from support.scenes import Numbers, awkward_dataset


@pytest.mark.parametrize(
    ("most", "expected"),
    [(5, [[3, 2, 5, 4, 0], [1, 3, 2, 5, 0], [0] * 5, [8, 9, 0, 0, 0]]), (2, [[3, 2], [1, 3], [0, 0], [8, 9]])],
)
def test_the_other_objects_are_the_category_then_the_rest_each_largest_first(tmp_path, most, expected):
    dataset = awkward_dataset(tmp_path)
    cache = fill_cache(dataset, Numbers(), "numbers")
    add_unreferred(dataset, cache, Numbers())
    split = SplitTensors.load(dataset, "train", cache, Vocabulary([]), 3, [*OBJECTS, *LABELS], most)
    features = split.batch(torch.tensor([0, 3, 4, 5])).features  # objects 1, 4, 6 and 7
    assert features["objects"][..., 0].tolist() == expected
    assert features["object_mask"].tolist() == [[key > 0 for key in row] for row in expected]
    assert features["object_locations"][:, :2, 5].tolist() == [[1, 1], [0, 0], [0, 0], [1, 0]]
    assert features["object_locations"][0, 0, :5].tolist() == pytest.approx([0.8, 0, 0.99, 0.19, 0.04])
    assert features["object_labels"][3, :2].tolist() == [[1, 0], [0, 0]]  # a man, and no category
    assert features["region_label"].tolist() == [[1, 0], [0, 1], [0, 1], [1, 0]]
    assert features["image_labels"].tolist() == [[1, 1], [1, 1], [0, 1], [1, 0]]
    assert split.widths == {name: block.shape[-1] for name, block in features.items()}


@pytest.mark.parametrize("skip_padding", [False, True])
def test_the_encoder_computes_what_torchs_layer_does(skip_padding):
    encoder = tiny_speaker(kind="transformer").scene
    (layer,) = encoder.layers
    tokens = torch.randn(2, 4, 6, dtype=torch.float64)
    mask = torch.tensor([[True, False, True, False], [True] * 4])
    layout, attend = encoder._layout_and_attention(mask, skip_padding)
    ours = layout.to_grid(_run_layer(layer, layout.to_nodes(tokens), attend))
    torch.testing.assert_close(ours[mask], layer(tokens, src_key_padding_mask=~mask)[mask])


def test_the_order_of_the_other_objects_does_not_matter():
    speaker, (batch, _) = tiny_speaker(kind="transformer"), world()
    flipped = {name: block.flip(1) if name.startswith("object") else block for name, block in batch.features.items()}
    torch.testing.assert_close(
        *(speaker.unroll(own).score(batch.targets)[0].chosen() for own in (batch.features, flipped))
    )


def test_geometry_is_finite_for_boxes_with_no_area_or_beyond_the_photo():
    boxes = torch.tensor([[[0.3, 0.3, 0.3, 0.29], [-0.5, 0, 1.5, 1], [0, 0, 0, 0]]])
    for target in boxes.split(1, dim=1):
        assert relative_geometry(boxes, target, torch.ones(1, 3, 1)).abs().max() < 10
