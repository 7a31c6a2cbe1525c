"""Options that several commands share."""

import json
import shlex
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING

from refgen.errors import RefgenError

if TYPE_CHECKING:
    from refgen.metrics.signed import SignedScores

RECIPE = "a YAML file, or a shipped recipe: mle, reinforce, scst, mrt, slr, listener, soft-targets, word-distance, best"
BACKBONE = "a timm model, thumbnail or labels"


def split_words(text: str, source: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise RefgenError(f"{source} {text}: {error}. Check its quotes.") from error


def add_backbone(parser: ArgumentParser, flag: str) -> None:
    parser.add_argument(
        flag, dest="backbone", metavar="NAME", help=f"{BACKBONE} (default: ResNet-152; thumbnail for toy)"
    )


def add_root(parser: ArgumentParser) -> None:
    parser.add_argument("--root", type=Path, default=Path(), metavar="DIR", help="where data/ and runs/ go")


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
