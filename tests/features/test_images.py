import numpy as np
import pytest
from PIL import Image

from refgen.errors import RefgenError
from refgen.features.images import ImageLoader, region_view
from refgen.features.location import location_features


@pytest.mark.parametrize(
    ("mode", "value", "suffix"),
    [
        ("L", 100, "jpg"),
        ("RGBA", (100, 100, 100, 255), "png"),
        ("CMYK", (0, 0, 0, 155), "jpg"),
        ("I;16", 25700, "png"),
    ],
)
def test_every_mode_becomes_the_same_rgb(tmp_path, mode, value, suffix):
    Image.new(mode, (8, 6), value).save(tmp_path / f"a.{suffix}")
    pixels = np.asarray(ImageLoader().load(tmp_path / f"a.{suffix}"))
    assert pixels.shape == (6, 8, 3)
    assert np.abs(pixels - 100.0).max() <= 1


def test_resized_copies_are_restored_with_one_notice(tmp_path, caplog):
    Image.new("RGB", (16, 16)).save(tmp_path / "a.png")
    loader = ImageLoader()
    assert [loader.load(tmp_path / "a.png", size).size for size in [(64, 48), (20, 30)]] == [
        (64, 48),
        (20, 30),
    ]
    assert len(caplog.records) == 1


def test_half_a_jpeg_is_named(tmp_path):
    path = tmp_path / "cut.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(RefgenError, match=r"cut\.jpg is not a whole image"):
        ImageLoader().load(path)


def test_a_region_keeps_its_aspect_ratio_on_the_fill():
    image = Image.new("RGB", (100, 50))
    image.paste((255, 0, 0), (10, 20, 50, 40))
    expected = np.full((8, 8, 3), (1, 2, 3))
    expected[2:6] = 255, 0, 0
    assert (region_view(image, (10, 20, 40, 20), 8, (1, 2, 3)) == expected).all()


@pytest.mark.parametrize("box", [(29.65, 38.33, 1.03, 0), (90, 40, 15, 15), (-3, -3, 9, 9), (100, 50, 0, 0)])
def test_thin_and_overhanging_boxes_show_only_real_pixels(box):
    view = region_view(Image.new("RGB", (100, 50), (9, 9, 9)), box, 8, (1, 1, 1))
    assert set(np.unique(view)) - {1} == {9}


def test_location_by_hand():
    expected = [[0.1, 0.4, 0.39, 0.58, 0.06]]
    assert location_features([(10, 20, 30, 10)], [(100, 50)]) == pytest.approx(np.array(expected))
