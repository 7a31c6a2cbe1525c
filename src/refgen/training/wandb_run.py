"""Logs a run to Weights & Biases. Whatever goes wrong with it, training goes on."""

import inspect
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from refgen.config.experiment import Experiment
from refgen.config.flags import flatten
from refgen.data.dataset import Dataset
from refgen.data.records import Referent
from refgen.errors import first_line
from refgen.features.pictures import Photos
from refgen.training.loggers import ValuesLogger

log = logging.getLogger(__name__)

_STEP = "trainer/global_step"
_SECONDS = {"init_timeout": 30, "finish_timeout": 60}


def under_agent() -> bool:
    """Check whether `wandb agent` started this process, and has chosen its run."""
    return "WANDB_SWEEP_ID" in os.environ


def is_logging() -> bool:
    """Check whether this process has a W&B run open."""
    import wandb

    return wandb.run is not None


@contextmanager
def agents_run(experiment: Experiment, folder: Path) -> Iterator[None]:
    """Start an agent's run now, in `folder`, and keep it for the trial's training inside the block.

    The agent takes a trial that has not reported within minutes for a failed one, and a seed model takes longer.
    """
    early_run = WandbRun(experiment, [], folder)
    stopped = False
    try:
        yield
    except KeyboardInterrupt:
        stopped = True
        raise
    finally:
        if is_logging():  # The trial never began, or it would have ended the run.
            early_run.finish({}, failed=True, stopped=stopped)


class WandbRun(ValuesLogger):
    """A W&B logger. Nothing waits for a login, and a failure to connect leaves it offline.

    Args:
        experiment: The run's settings.
        rows: The rows of `metrics.csv` so far. It first sends those that W&B lacks, so that its curves are whole.
        folder: Where W&B's files go. The default is the run's folder.
    """

    def __init__(self, experiment: Experiment, rows: Sequence[Mapping[str, Any]], folder: Path | None = None) -> None:
        super().__init__()
        self._config = experiment.wandb
        self._run = experiment.run
        self._settings = nested(flatten(experiment.settings))
        self._folder = folder or self._run.path
        self.experiment: Any = None
        """W&B's own run, under the name that Lightning's loggers give it."""
        self._broken = False
        self._first_new_step = 0
        with self._warning_of_failure():
            self.experiment = self._connect()
            self.experiment.define_metric("*", step_metric=_STEP, step_sync=True)
            if self.experiment.resumed:  # It may hold steps after the checkpoint, which are taken again.
                self._first_new_step = max(self.experiment.step, self.experiment.summary.get(_STEP, -1) + 1)
            for row in rows:
                self.log_metrics(_typed(row), int(row["step"]))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Send a step's values, unless W&B has that step already."""
        if not self._broken and (step or 0) >= self._first_new_step:
            with self._warning_of_failure():
                self.experiment.log({**metrics, _STEP: step}, step=step)

    def log_examples(self, dataset: Dataset, expressions: Mapping[Referent, str], step: int) -> None:
        """Send a table with each referent's picture, expression and references."""
        if self._broken:
            return
        with self._warning_of_failure():
            import wandb

            photos = Photos(dataset)
            rows = []
            for referent, expression in expressions.items():
                picture = wandb.Image(photos.picture(referent))
                rows.append([referent.ref_id, picture, expression, " | ".join(referent.references)])
            table = wandb.Table(columns=["ref_id", "image", "expression", "references"], data=rows)
            self.log_metrics({"val/examples": table}, step)

    def finish(self, best: Mapping[str, Any], failed: bool = False, stopped: bool = False) -> None:
        """End the run.

        Args:
            best: The row of `best.ckpt`. Its scores become the summary, which a sweep ranks by.
            failed: Whether training raised an error.
            stopped: Whether a signal stopped it.
        """
        if self.experiment is not None:
            with self._warning_of_failure():
                scores = {key: value for key, value in _typed(best).items() if key.startswith("val/")}
                self.experiment.summary.update(scores)
                if stopped and under_agent():  # The sweep then hands this trial out again.
                    self.experiment.mark_preempting()
                self.experiment.finish(exit_code=int(failed or stopped))
        if self._broken:
            _drop_broken_service()

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        """Turn W&B's first failure into a warning, after which nothing more is sent."""
        try:
            yield
        except Exception as error:  # Its client raises many kinds.
            if not self._broken:
                log.warning("W&B failed (%s). Training goes on, into %s.", first_line(error), self._run.metrics_file)
            self._broken = True

    def _connect(self) -> Any:
        """Take the run that an agent has open, or else start one: online if that is wanted and works."""
        import wandb

        if under_agent() and wandb.run:
            return wandb.run
        if self._config.mode != "online" or os.environ.get("WANDB_MODE") == "offline":
            return self._start("offline")
        try:
            if _has_key():
                return self._start("online")
            cause = "there is no key; run wandb login"
        except Exception as error:
            cause = first_line(error)
            wandb.teardown()  # Otherwise the run that failed to start keeps its id.
        offline_folders = f"{self._folder}/wandb/offline-run-*"
        log.warning("W&B cannot go online (%s). Logging offline, for wandb sync %s", cause, offline_folders)
        return self._start("offline")

    def _start(self, mode: Any) -> Any:
        """Start W&B's run, in the mode `online` or `offline`."""
        import wandb

        destination = {}
        if not under_agent():  # An agent has chosen these.
            destination = {
                "id": self._run.record()["id"],
                "project": self._config.project,
                "entity": self._config.entity,
            }
        self._folder.mkdir(parents=True, exist_ok=True)
        offline_folders = list((self._folder / "wandb").glob("offline-run-*"))
        wandb_run = wandb.init(
            mode=mode,
            resume="allow" if mode == "online" else None,
            dir=self._folder,
            group=self._config.group,
            name=self._config.name or self._run.path.name,
            config=self._settings,
            settings=_client_settings(),
            **destination,
        )
        where = wandb_run.url if mode == "online" else f"offline, for wandb sync {Path(wandb_run.dir).parent}"
        log.info("Logging to W&B: %s", where)
        _set_aside_superseded(offline_folders, wandb_run)
        return wandb_run


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Nest settings by the dots in their names, which W&B reads as paths. A component's class goes to `class_path`."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        path = name.split(".")
        if any(other.startswith(f"{name}.") for other in flat):
            path.append("class_path")
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = value
    return tree


def _client_settings() -> dict[str, Any]:
    """Choose the client's timeouts, of which older clients know only the first, and silence it."""
    import wandb

    settings = {name: seconds for name, seconds in _SECONDS.items() if name in wandb.Settings.model_fields}
    if "WANDB_SILENT" not in os.environ:
        settings["silent"] = True
    return settings


def _set_aside_superseded(offline_folders: Sequence[Path], wandb_run: Any) -> None:
    """Move a run's earlier offline folders away. Syncing one would replace the new one, which holds everything."""
    current = Path(wandb_run.dir).parent
    for folder in offline_folders:
        if folder.name != current.name and (folder / f"run-{wandb_run.id}.wandb").exists():
            superseded = folder.parent / "superseded"
            superseded.mkdir(exist_ok=True)
            folder.rename(superseded / folder.name)


def _drop_broken_service() -> None:
    """Let go of W&B's service. A dead one would fail each later trial too, and end the process with a traceback."""
    try:
        import wandb

        wandb.teardown()
    except (Exception, SystemExit) as error:  # The user has been warned of the failure that causes this.
        log.debug("W&B's service did not close (%s).", first_line(error))


def _has_key() -> bool:
    """Check for an API key without asking for one."""
    import wandb

    if "prompt" in inspect.signature(wandb.login).parameters:  # Clients that have this are dropping `wandb.api`.
        return wandb.login(prompt=False, verify=False)
    return bool(wandb.api.api_key)


def _typed(row: Mapping[str, Any]) -> dict[str, Any]:
    """Give the values of a row of `metrics.csv`, apart from its step, with the numbers as floats."""
    return {key: _number_or_text(value) for key, value in row.items() if key != "step"}


def _number_or_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return value
