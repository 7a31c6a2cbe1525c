"""Keeps the runs of one sweep or table from having their checkpoints chosen by different scores."""

from collections.abc import Iterable

from refgen.config.monitor import monitors_reward
from refgen.errors import RefgenError
from refgen.jobs.job import Job
from refgen.jobs.training import StoredRun, Training
from refgen.runs.folder import Run


def require_one_criterion(trials: Iterable[Job]) -> None:
    """Refuse trials that a user's reward would choose for, beside some for which CIDEr has chosen already."""
    chosen_by_cider: list[Training] = []
    others: list[Training] = []
    for trial in trials:
        if isinstance(trial, StoredRun):  # It may be a stranger's, and building its strategy would run their code.
            continue
        if isinstance(trial, Training) and not trial.place.numbered and not trial.template.validation.monitor:
            run = Run(trial.out)
            group = chosen_by_cider if run.exists and run.monitored() == "cider" else others
            group.append(trial)
    if not chosen_by_cider or not others:
        return
    earlier = next(filter(_would_monitor_reward, chosen_by_cider), None)
    later = next(filter(_would_monitor_reward, others), None) if earlier else None
    if earlier and later:
        raise RefgenError(
            f"CIDEr chose the checkpoint of {earlier.out}, and your reward would choose that of {later.out}, "
            "so the two would not compare. Add --validation.monitor cider, or use a new --out."
        )


def _would_monitor_reward(trial: Training) -> bool:
    return monitors_reward(None, trial.template.strategy)
