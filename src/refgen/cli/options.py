"""Options that several commands share."""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refgen.metrics.signed import SignedScores

RECIPE = "a YAML file, or a shipped recipe: mle, reinforce, scst, mrt, slr, listener, soft-targets, word-distance, best"
BACKBONE = "a timm model, thumbnail or labels"


def add_images(parser: ArgumentParser, skip: bool) -> None:
    parser.add_argument("--images", type=Path, metavar="DIR", help="the folder of photos")
    if skip:
        parser.add_argument("--skip-missing-images", action="store_true", help="leave out photos that DIR lacks")


def add_weights(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, metavar="FILE", help="the backbone's weights, in place of a download")


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda, cuda:1, ...")


def add_listener(parser: ArgumentParser) -> None:
    parser.add_argument("--listener", type=Path, metavar="RUN", help="judge whether this listener finds the objects")


def add_output(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--no-meteor", dest="meteor", action="store_false", help="do not start Java for METEOR")


def print_scores(signed: "SignedScores", as_json: bool) -> None:
    from refgen.results.text import scores_table

    print(json.dumps(signed.as_dict()) if as_json else scores_table({"": signed}))
