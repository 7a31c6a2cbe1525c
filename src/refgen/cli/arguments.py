"""Every command's arguments. Nothing heavy is imported here, so that `--help` answers at once."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from refgen import __version__
from refgen.errors import RefgenError

_TAKE_SETTINGS = ("train", "pipeline")
_RECIPE = "a YAML file, or mle, mrt, reinforce or scst"
_BACKBONE = "a timm model, thumbnail or labels"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RefgenError(f"{message}. See {self.prog} --help.")


def parse_arguments(argv: Sequence[str]) -> Namespace:
    parser = _Parser(prog="refgen", description="Referring expression generation.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"refgen {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add, summary in (
        (_prepare, "read annotations into a data set folder"),
        (_extract, "cache a backbone's features for a data set"),
        (_train, "train a recipe, or resume its run"),
        (_evaluate, "decode and score a split with a run's best model"),
        (_score, "score anyone's predictions"),
        (_pipeline, "prepare, extract, train and evaluate, doing only what is missing"),
    ):
        name = add.__name__.lstrip("_")
        add(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, add_help=name != "train"))
    argv, settings = _split_settings(list(argv), commands.choices)
    arguments = parser.parse_args(argv)
    arguments.settings = settings
    if arguments.command == "train" and not arguments.recipe:
        if not arguments.help:
            commands.choices["train"].error("a RECIPE is required")
        commands.choices["train"].print_help()
        raise SystemExit(0)
    return arguments


def _split_settings(argv: list[str], parsers: dict[str, _Parser]) -> tuple[list[str], list[str]]:
    """Take out each `--key value` that the command does not know itself. Those override the recipe."""
    if not argv or argv[0] not in _TAKE_SETTINGS:
        return argv, []
    own, settings, rest = argv[:1], [], argv[1:]
    while rest:
        word = rest.pop(0)
        if not word.startswith("--") or word.partition("=")[0] in parsers[argv[0]]._option_string_actions:
            own.append(word)
        else:
            has_value = "=" not in word and rest and not rest[0].startswith("--")
            settings += [word, rest.pop(0)] if has_value else [word]
    return own, settings


def _images(parser: ArgumentParser, skip: bool) -> None:
    parser.add_argument("--images", type=Path, metavar="DIR", help="the folder of photos")
    if skip:
        parser.add_argument("--skip-missing-images", action="store_true", help="leave out photos that DIR lacks")


def _weights(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, metavar="FILE", help="the backbone's weights, in place of a download")


def _device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda, cuda:1, ...")


def _output(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--no-meteor", dest="meteor", action="store_false", help="do not start Java for METEOR")


def _prepare(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a RefCOCO archive, its folder, or toy")
    parser.add_argument("--out", type=Path, required=True, metavar="DATA")
    _images(parser, skip=True)
    parser.add_argument("--split-by", metavar="NAME", help="read refs(NAME).p (default: unc, or the only one)")


def _extract(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--backbone", metavar="NAME", help=f"{_BACKBONE} (default: resnet152.tv_in1k)")
    _images(parser, skip=False)
    _weights(parser)
    parser.add_argument("--name", help="what to call these features (default: the backbone's name)")
    _device(parser)


def _train(parser: ArgumentParser) -> None:
    parser.usage = "refgen train RECIPE --data.path DATA --data.backbone NAME --out RUN [--KEY VALUE ...]"
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help=_RECIPE)
    parser.add_argument("-h", "--help", action="store_true", help="after a RECIPE, list all of its settings")


def _evaluate(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--split", default="val", help="val (default), testA, testB, ...")
    parser.add_argument("--beam", type=int, metavar="WIDTH", help="beam search, in place of greedy decoding")
    parser.add_argument("--sample", action="store_true", help="one random draw")
    parser.add_argument("--mbr", type=int, metavar="N", help="minimum Bayes risk over N random draws")
    parser.add_argument("--reward", help="what --mbr agrees on, such as cider (default) or cider+0.5*bleu")
    parser.add_argument("--temperature", type=float, default=1.0, help="of random draws")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest words")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest share P")
    parser.add_argument("--seed", type=int, help="of random draws (default: 0)")
    parser.add_argument("--data", type=Path, metavar="DATA", help="the run's data set, if it has moved")
    _device(parser)
    _output(parser)


def _score(parser: ArgumentParser) -> None:
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS")
    parser.add_argument("--data", type=Path, required=True, metavar="DATA")
    _output(parser)


def _pipeline(parser: ArgumentParser) -> None:
    parser.epilog = "Any other --KEY VALUE overrides the recipe and, but for strategy and optimizer, its seed model's."
    parser.add_argument("recipe", metavar="RECIPE", help=_RECIPE)
    parser.add_argument("--data", default="toy", help="toy (default), a RefCOCO archive, or a prepared data set")
    parser.add_argument("--backbone", metavar="NAME", help=f"{_BACKBONE} (default: ResNet-152; thumbnail for toy)")
    _images(parser, skip=True)
    _weights(parser)
    parser.add_argument("--root", type=Path, default=Path(), metavar="DIR", help="where data/ and runs/ go")
    parser.add_argument("--split", default="val", help="the split to show (default: val)")
    parser.add_argument("--seed-args", default="", metavar="FLAGS", help="settings for the MLE seed model alone")
