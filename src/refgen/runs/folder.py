"""What a run folder holds, and where."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from refgen.errors import RefgenError, require
from refgen.files import check_format, decode_text, read_bytes, read_versioned

FORMAT = 1


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(decode_text(read_bytes(path), path))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "unreadable characters"
        raise RefgenError(f"{path} is not valid YAML{place} ({problem}). Correct it there.") from error
    require(isinstance(content, dict), f"{path} should hold settings as `key: value` lines. Check the file.")
    return dict(content)


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        run = cls(Path(path))
        require(run.exists, f"{path} is not a run: it has no run.json. Give a folder that refgen train wrote.")
        return run

    @property
    def exists(self) -> bool:
        return self.record_file.is_file()

    @property
    def begun(self) -> bool:
        """False also for a run that was killed between writing its first two files."""
        return self.exists and (self.config_file.exists() or self.best.parent.exists())

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    def predictions_file(self, split: str, decoding: str) -> Path:
        return self.path / "predictions" / f"{split}.{decoding}.json"

    def scores_file(self, split: str, decoding: str) -> Path:
        return self.path / "scores" / f"{split}.{decoding}.json"

    def record(self) -> dict[str, Any]:
        """Fingerprints, and the versions and commit of each start."""
        return read_versioned(self.record_file, FORMAT, ("id", "fingerprints", "starts"))

    def config(self) -> dict[str, Any]:
        config = read_yaml(self.config_file)
        check_format(config, FORMAT, self.config_file)
        for section in ("data", "speaker"):
            require(isinstance(config.get(section), dict), f"{self.config_file} has no '{section}'. Restore it.")
        return config

    def metrics(self) -> list[dict[str, str]]:
        """The rows of `metrics.csv`, without their empty cells."""
        if not self.metrics_file.exists():
            return []
        text = decode_text(read_bytes(self.metrics_file), self.metrics_file)
        rows = [{key: value for key, value in row.items() if value} for row in csv.DictReader(io.StringIO(text))]
        for line, row in enumerate(rows, 2):
            require(row.get("step", "").isdecimal(), f"{self.metrics_file} has no step in row {line}. Restore it.")
        return rows
