"""`refgen pipeline`: from annotations to trained runs, doing only what is missing."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from refgen.data.dataset import MANIFEST, Dataset
from refgen.data.prepare import prepare, source_name
from refgen.errors import require
from refgen.features.backbones import DEFAULT_BACKBONE, THUMBNAIL
from refgen.features.cache import FeatureCache, cache_folder
from refgen.features.extract import extract
from refgen.inference.evaluate import Evaluation, evaluate
from refgen.metrics.scores import Scorer
from refgen.training.datamodule import ReferentData
from refgen.training.experiment import Experiment
from refgen.training.fit import train
from refgen.training.parser import flag_layers
from refgen.training.record import conflicts, fingerprints_of
from refgen.training.seed_model import open_seed_model
from refgen.training.trainer import trainer_options

_LAST_STAGE_ONLY = ("strategy", "optimizer")
# `train` lets these change on resuming. Here that would alter a seed model under the runs that were built on it.
_CHANGE_THE_RESULT = (
    "validation.patience",
    *(f"trainer.{name}" for name in ("max_epochs", "min_epochs", "max_steps", "min_steps", "precision")),
)
_SET_HERE = ("out", "data.path", "data.backbone")


def run_pipeline(
    recipe: str,
    source: str,
    scorer: Scorer,
    *,
    root: Path,
    split: str = "val",
    backbone: str | None = None,
    images: Path | None = None,
    skip_missing_images: bool = False,
    weights: Path | None = None,
    flags: Sequence[str] = (),
    seed_flags: Sequence[str] = (),
) -> list[Evaluation]:
    """The evaluation of `recipe` on `split`, after that of its MLE seed model if it needs one.

    `flags` go to both, apart from those of strategy and optimiser. `seed_flags` go to the seed model alone.
    """
    given = {key: layer.source for layer in flag_layers(flags) for key in layer.settings}
    for key in _SET_HERE:
        require(key not in given, f"The pipeline sets --{key} itself. Use its own options, or refgen train.")
    shared = [source.replace(" ", "=", 1) for key, source in given.items() if not key.startswith(_LAST_STAGE_ONLY)]
    # Mistakes in the flags are found now, not after hours of extraction.
    placeholders = [f"--{key}={root / 'runs'}" for key in _SET_HERE]
    planned = Experiment.from_command(recipe, [*flags, *placeholders])
    trainer_options(planned.trainer)
    seeded = planned.strategy.needs_seed_model and planned.seed_run is None
    require(
        seeded or not seed_flags,
        f"{recipe} trains no seed model here, so --seed-args has no use. Leave it out.",
    )
    if seeded:
        trainer_options(Experiment.from_command("mle", [*shared, *seed_flags, *placeholders]).trainer)

    if (Path(source) / MANIFEST).is_file():
        dataset = Dataset.open(source)
    else:
        out = root / "data" / (source_name(source) + ("-subset" if skip_missing_images else ""))
        dataset = prepare([source], out, images=images, skip_missing_images=skip_missing_images)
    dataset.split(split)
    backbone = backbone or (THUMBNAIL if dataset.toy else DEFAULT_BACKBONE)
    named = cache_folder(dataset, backbone)  # features that `extract --name` has named are used as they are
    architecture = FeatureCache.at(named).backbone if FeatureCache.is_finished(named) else backbone
    extract(dataset, architecture, images=images, weights=weights, name=backbone)

    folder = root / "runs" / dataset.path.resolve().name / backbone
    data = [f"--data.path={dataset.path}", f"--data.backbone={backbone}"]
    runs = []
    if seeded:
        runs.append(train(_placed("mle", [*shared, *seed_flags, *data], folder), scorer))
        data.append(f"--init_from={runs[0].path}")
    elif planned.seed_run:
        runs.append(planned.seed_run)
    runs.append(train(_placed(recipe, [*flags, *data], folder), scorer))
    return [evaluate(run, split, scorer, data=dataset.path, meteor=planned.validation.meteor) for run in runs]


def _placed(recipe: str, flags: list[str], folder: Path) -> Experiment:
    """The experiment in the first of `mrt`, `mrt-2`, … that is free or holds this very experiment."""
    for number in itertools.count(1):
        out = folder / (Path(recipe).stem + (f"-{number}" if number > 1 else ""))
        experiment = Experiment.from_command(recipe, [*flags, f"--out={out}"], inherit_from_out=False)
        if not experiment.run.begun:
            break
        if not experiment.changes_from(experiment.run, also=_CHANGE_THE_RESULT):
            data = ReferentData(experiment.data, experiment.speaker.max_length, experiment.seed)
            if not conflicts(experiment, fingerprints_of(experiment, data, open_seed_model(experiment))):
                break
    return experiment
