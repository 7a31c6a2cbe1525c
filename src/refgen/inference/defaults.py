"""The models that ship with refgen, which are used when none is named, and the default widths of beams."""

from pathlib import Path

BEAM = 10
BEAM_FOR_LOOKS = 30
_SHIPPED = Path(__file__).parents[1] / "shipped"


def default_speaker() -> Path:
    """Return the export of the shipped speaker."""
    return _SHIPPED / "speaker"


def default_listener() -> Path:
    """Return the export of the shipped listener."""
    return _SHIPPED / "listener"


def default_looks() -> Path:
    """Return the folder of the typical crops, against which the looks of an object are judged."""
    return _SHIPPED / "looks"
