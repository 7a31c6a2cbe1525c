"""Prediction files, in the field's format: `{"predictions": [{"ref_id": 7, "sent": "left guy"}]}`."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from refgen.data.fields import Row
from refgen.errors import require
from refgen.files import check_format, parse_json, read_bytes, write_json

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class Predictions:
    expressions: dict[int, str]
    """By `ref_id`."""
    origin: dict[str, str] = field(default_factory=dict)
    """What made them (`decoding`, `backbone`, `dataset`, `weights`), where refgen wrote the file."""


def write_predictions(path: Path, predictions: Predictions) -> None:
    rows = [{"ref_id": key, "sent": text} for key, text in sorted(predictions.expressions.items())]
    write_json(path, {"refgen": {"format": FORMAT, **predictions.origin}, "predictions": rows}, indent=None)


def read_predictions(path: Path) -> Predictions:
    """Read the field's format, or its bare list. The last row of a repeated id counts."""
    content = parse_json(read_bytes(path), path)
    file = Row({"predictions": content} if isinstance(content, list) else content, str(path))
    rows = [(row.integer("ref_id"), row.text("sent")) for row in file.rows("predictions")]
    require(rows, f"{path} holds no predictions. Check that it is the right file.")
    expressions = dict(rows)
    if repeats := len(rows) - len(expressions):
        log.warning("%s: %d rows repeat an earlier ref_id. The last of each counts.", path, repeats)
    if not file.has("refgen"):
        return Predictions(expressions)
    origin = file.content["refgen"]
    check_format(origin, FORMAT, path)
    return Predictions(expressions, {key: str(value) for key, value in origin.items() if key != "format"})
