"""The parser of the command line. Nothing heavy is imported here, so that `--help` answers at once."""

import importlib
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

from refgen import __version__
from refgen.errors import RefgenError

COMMANDS = (
    "pipeline", "prepare", "extract", "targets", "train", "evaluate", "score", "compare", "describe",
    "fetch", "sweep", "trial", "reproduce", "report", "doctor",
)  # fmt: skip


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RefgenError(f"{message}. See {self.prog} --help.")


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """The arguments, with the command's function as `command`."""
    parser = _Parser(prog="refgen", description="Referring expression generation.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"refgen {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    argv = list(argv)
    settings: list[str] = []
    for name in COMMANDS:
        module = importlib.import_module(f"refgen.cli.commands.{name}")
        summary = module.SUMMARY
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False, add_help=name != "train")
        module.add_arguments(own)
        own.set_defaults(command=module.run)
        if argv[:1] == [name] and getattr(module, "TAKES_SETTINGS", False):
            argv, settings = _split_settings(argv, own)
    arguments = parser.parse_args(argv)
    arguments.settings = settings
    if argv[0] == "train" and not arguments.recipe:
        if not arguments.help:
            commands.choices["train"].error("a RECIPE is required")
        commands.choices["train"].print_help()
        raise SystemExit(0)
    return arguments


def _split_settings(argv: list[str], parser: ArgumentParser) -> tuple[list[str], list[str]]:
    """Take out each `--key value` that the command does not know itself. Those override the recipe."""
    own, settings, rest = argv[:1], [], argv[1:]
    while rest:
        word = rest.pop(0)
        if word == "--seed-args" and rest:  # its value is made of flags
            own.append(f"{word}={rest.pop(0)}")
        elif not word.startswith("--") or word.partition("=")[0] in parser._option_string_actions:
            own.append(word)
        else:
            has_value = "=" not in word and rest and not rest[0].startswith("--")
            settings += [word, rest.pop(0)] if has_value else [word]
    return own, settings
