"""Where an object stands in its photo."""

from collections.abc import Sequence

import numpy as np

from refgen.data.records import Box

LOCATION_WIDTH = 5


def location_features(boxes: Sequence[Box], sizes: Sequence[tuple[int, int]]) -> np.ndarray:
    """`[x/W, y/H, (x+w−1)/W, (y+h−1)/H, wh/WH]` for each box on an image of size (W, H) (Yu et al. 2016)."""
    x, y, w, h = np.array(boxes, dtype=np.float64).reshape(-1, 4).T
    width, height = np.array(sizes, dtype=np.float64).reshape(-1, 2).T
    columns = x / width, y / height, (x + w - 1) / width, (y + h - 1) / height, w * h / (width * height)
    return np.stack(columns, axis=1).astype(np.float32)
