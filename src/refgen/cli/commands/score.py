"""`refgen score`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from refgen.cli import options

SUMMARY = "score anyone's predictions"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS")
    parser.add_argument("--data", type=Path, required=True, metavar="DATA")
    options.add_output(parser)


def run(arguments: Namespace) -> None:
    from refgen.data.dataset import Dataset
    from refgen.data.predictions import read_predictions
    from refgen.metrics.scores import Scorer
    from refgen.metrics.signed import score_predictions

    predictions, dataset = read_predictions(arguments.predictions), Dataset.open(arguments.data)
    with Scorer() as scorer:
        signed = score_predictions(predictions, dataset, scorer, arguments.predictions, meteor=arguments.meteor)
    options.print_scores(signed, arguments.json)
