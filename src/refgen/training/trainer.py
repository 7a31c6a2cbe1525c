"""Lightning's Trainer, set up for this machine."""

import logging
import sys
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment

from refgen.errors import RefgenError, first_line, require
from refgen.features.hardware import has_bfloat16
from refgen.runs.folder import Run
from refgen.training.checkpoints import AtomicCheckpointIO
from refgen.training.datamodule import ReferentData
from refgen.training.limits import StepLimit, TimeLimit

_POSITIVE = (
    *("max_epochs", "max_steps", "limit_train_batches", "limit_val_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "accumulate_grad_batches"),
)
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")


def trainer_options(given: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's arguments, checked, with what the user left unset chosen for this machine."""
    for name in _POSITIVE:
        value = given[name]
        unlimited = value == -1 and name.startswith("max_")
        require(
            not isinstance(value, (int, float)) or value > 0 or unlimited,
            f"trainer.{name} is {value}. It must be above 0.",
        )
    clip = given["gradient_clip_val"]
    require((clip or 0) >= 0, f"trainer.gradient_clip_val is {clip}. It cannot be negative.")
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    try:
        # Slurm's variables must not turn this one process into a rank of something larger.
        probe = Trainer(**given | quiet, plugins=[LightningEnvironment()])
    except (MisconfigurationException, ValueError, TypeError, RuntimeError, ImportError) as error:
        raise RefgenError(f"Lightning refuses the --trainer settings: {first_line(error)}.") from error
    require(
        probe.num_devices * probe.num_nodes == 1,
        "refgen trains on one device. Set --trainer.devices 1 and --trainer.num_nodes 1.",
    )
    require(
        probe.precision in _PRECISIONS,
        f"trainer.precision is {given['precision']}. Use one of {', '.join(_PRECISIONS)}.",
    )
    chosen = {
        "precision": "bf16-mixed" if has_bfloat16(probe.strategy.root_device) else "32-true",
        "enable_progress_bar": sys.stdout.isatty(),
        "enable_model_summary": False,
    }
    return given | {key: value for key, value in chosen.items() if given[key] is None}


def check_batch_counts(options: dict[str, Any], data: ReferentData) -> None:
    """Refuse now what Lightning would refuse only once the run has been started."""
    used = {}
    for split, batches in data.batch_counts.items():
        limit = options[f"limit_{split}_batches"]
        used[split] = min(limit, batches) if isinstance(limit, int) else int(batches * (limit or 1))
        require(
            used[split] > 0,
            f"trainer.limit_{split}_batches is {limit}, which leaves none of {batches}. Raise it.",
        )
    interval = options["val_check_interval"]
    require(
        not isinstance(interval, int) or options["check_val_every_n_epoch"] is None or interval <= used["train"],
        f"trainer.val_check_interval is {interval}, and an epoch has {used['train']} batches. Lower it.",
    )


def build_trainer(options: dict[str, Any], run: Run, callbacks: list[Callback]) -> Trainer:
    callbacks = [*callbacks, StepLimit(options["max_steps"]), TimeLimit(options["max_time"])]
    limits: dict[str, Any] = {"max_steps": -1, "max_time": None, "max_epochs": options["max_epochs"] or -1}
    return Trainer(
        **options | limits,
        logger=False,
        callbacks=[*callbacks, *([TQDMProgressBar()] if options["enable_progress_bar"] else [])],
        plugins=[AtomicCheckpointIO(), LightningEnvironment()],
        default_root_dir=run.path,
        num_sanity_val_steps=0,
    )
