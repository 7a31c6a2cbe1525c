"""`refgen pipeline`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from refgen.cli import options
from refgen.errors import RefgenError

SUMMARY = "prepare, extract, train and evaluate, doing only what is missing"
TAKES_SETTINGS = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Any other --KEY VALUE overrides the recipe and, but for strategy and optimizer, its seed model's."
    parser.add_argument("recipe", metavar="RECIPE", help=options.RECIPE)
    parser.add_argument("--data", default="toy", help="toy (default), a RefCOCO archive, or a prepared data set")
    parser.add_argument(
        "--backbone", metavar="NAME", help=f"{options.BACKBONE} (default: ResNet-152; thumbnail for toy)"
    )
    options.add_images(parser, skip=True)
    options.add_weights(parser)
    parser.add_argument("--root", type=Path, default=Path(), metavar="DIR", help="where data/ and runs/ go")
    parser.add_argument("--split", default="val", help="the split to show (default: val)")
    parser.add_argument("--seed-args", default="", metavar="FLAGS", help="settings for the MLE seed model alone")


def run(arguments: Namespace) -> None:
    from refgen.metrics.scores import Scorer
    from refgen.results.text import examples_table, scores_table
    from refgen.training.pipeline import run_pipeline

    try:
        seed_flags = shlex.split(arguments.seed_args)
    except ValueError as error:
        raise RefgenError(f"--seed-args {arguments.seed_args}: {error}. Check its quotes.") from error
    with Scorer() as scorer:
        results = run_pipeline(
            arguments.recipe,
            arguments.data,
            scorer,
            root=arguments.root,
            split=arguments.split,
            backbone=arguments.backbone,
            images=arguments.images,
            skip_missing_images=arguments.skip_missing_images,
            weights=arguments.weights,
            flags=arguments.settings,
            seed_flags=seed_flags,
        )
    last = results[-1]
    names = [result.run.path.name for result in results]
    if len(set(names)) < len(names):
        names[0] = "seed model"
    named = dict(zip(names, results, strict=True))
    print(f"\n{last.dataset.label}, {last.split}; the runs are in {last.run.path.parent}\n")
    print(scores_table({name: result.signed for name, result in named.items()}), end="\n\n")
    said = {name: result.predictions.expressions for name, result in named.items()}
    print(examples_table(last.dataset.split(last.split), said))
