"""The files of a run folder."""

import csv
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refgen.errors import explain_errors, require
from refgen.files import check_format, check_schema, decode_text, read_bytes, read_yaml, remove_partials
from refgen.locks import LOCK
from refgen.runs.schemas import ConfigFile, RecordFile, read_whole

FORMAT = 1
MONITORED_REWARD = "monitored_reward"
"""A run whose reward chooses `best.ckpt` logs that under this name too."""
CRITERIA = {MONITORED_REWARD: "reward", "cider": "CIDEr", "listener_accuracy": "listener accuracy"}
"""The validation scores that choose `best.ckpt`. A run uses the first that it has."""


def criterion(row: dict[str, str]) -> float | None:
    """Read the score that chooses `best.ckpt` from a row of `metrics.csv`."""
    return next((float(row[f"val/{key}"]) for key in CRITERIA if f"val/{key}" in row), None)


def best_score(rows: list[dict[str, str]]) -> float:
    """Find the best validation score, which is −∞ before the first."""
    score = criterion(best_of(rows))
    return -math.inf if score is None else score


def best_of(rows: list[dict[str, str]]) -> dict[str, str]:
    """Find the row with the best validation score, if any. Step 0 is the seed model's, and does not count."""
    scored = [row for row in rows if int(row["step"]) > 0 and criterion(row) is not None]
    return max(scored, key=lambda row: criterion(row) or 0, default={})


@dataclass(frozen=True)
class Run:
    """A folder that `refgen train` has written, or will write."""

    path: Path

    @classmethod
    def open(cls, path: str | Path) -> "Run":
        """Open a folder that must be a run already."""
        run = cls(Path(path))
        require(run.exists, f"{path} is not a run: it has no run.json. Give a folder that refgen train wrote.")
        return run

    @property
    def exists(self) -> bool:
        """Whether the folder is a run."""
        return self.record_file.is_file()

    @property
    def begun(self) -> bool:
        """Whether training has started here. A run that was killed between its first two files has not."""
        return self.exists and (self.config_file.exists() or self.best.parent.exists())

    @property
    def has_results(self) -> bool:
        """Whether there is anything to lose. Until there is, any experiment may start in the folder."""
        stored = (self.best, self.last, self.predictions_folder, self.scores_folder)
        return self.begun and (any(path.exists() for path in stored) or bool(self.best_row()))

    @property
    def record_file(self) -> Path:
        """The file that `record` reads."""
        return self.path / "run.json"

    @property
    def config_file(self) -> Path:
        """The file of every setting."""
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        """The log of training and validation."""
        return self.path / "metrics.csv"

    @property
    def status_file(self) -> Path:
        """The file that says how the latest start ended."""
        return self.path / "status.json"

    @property
    def trained_photos_file(self) -> Path:
        """The list of the photos that the run and its seed models trained on."""
        return self.path / "trained_photos.json"

    @property
    def claim_file(self) -> Path:
        """The file that reserves the folder for a planned run until that starts."""
        return self.path / f"{LOCK}.claim"

    @property
    def best(self) -> Path:
        """The checkpoint with the best validation score."""
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def last(self) -> Path:
        """The checkpoint that training resumes from."""
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def predictions_folder(self) -> Path:
        """The folder of the expressions that `evaluate` has decoded."""
        return self.path / "predictions"

    @property
    def scores_folder(self) -> Path:
        """The folder of their scores, in files of the same names."""
        return self.path / "scores"

    def predictions_file(self, split: str, decoding: str) -> Path:
        """Name the file of predictions for a split, as `stored_split` names it, and a decoder's name."""
        return self.predictions_folder / f"{split}.{decoding}.json"

    def scores_file(self, split: str, decoding: str) -> Path:
        """Name the file with the scores of `predictions_file`."""
        return self.scores_folder / f"{split}.{decoding}.json"

    def record(self) -> dict[str, Any]:
        """Read the run's id, its fingerprints, and the versions and commit of each start."""
        return read_whole(self.record_file, FORMAT, RecordFile)

    def config(self) -> dict[str, Any]:
        """Read the settings as plain data. Nothing that they name is imported."""
        config = read_yaml(self.config_file)
        check_format(config, FORMAT, self.config_file)
        check_schema(config, ConfigFile, self.config_file)
        return config

    def data_path(self) -> Path:
        """Read where the run's data set was when it last trained."""
        return Path(self.config()["data"]["path"])

    def features_name(self) -> str:
        """Read the name of the run's feature cache, which is its backbone's unless `extract` was given another."""
        return self.config()["data"]["backbone"]

    def metrics(self) -> list[dict[str, str]]:
        """Read the rows of `metrics.csv`, without their empty cells."""
        if not self.metrics_file.exists():
            return []
        text = decode_text(read_bytes(self.metrics_file), self.metrics_file)
        rows = [{key: value for key, value in row.items() if value} for row in csv.DictReader(io.StringIO(text))]
        for line, row in enumerate(rows, 2):
            require(row.get("step", "").isdecimal(), f"{self.metrics_file} has no step in row {line}. Restore it.")
            with explain_errors(f"{self.metrics_file} has no score in row {line}", "Restore it.", (ValueError,)):
                criterion(row)
        return rows

    def best_row(self) -> dict[str, str]:
        """Read the row of `metrics.csv` with the best validation score, which is empty if there is none."""
        return best_of(self.metrics())

    def monitored(self) -> str | None:
        """Name the `validation.monitor` that chose the best checkpoint: `reward` or `cider`. None before any."""
        best_row = self.best_row()
        if not best_row:
            return None
        return "reward" if f"val/{MONITORED_REWARD}" in best_row else "cider"

    def remove_partials(self) -> None:
        """Delete the half-written files that killed processes left in the run."""
        for folder in (self.path, *self.path.glob("*/")):
            remove_partials(folder)
