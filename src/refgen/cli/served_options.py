"""The options of the commands that take a served model, `openai:MODEL`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path

from refgen.errors import require
from refgen.files import parse_json
from refgen.inference.served.model import PREFIX, ServedModel, is_served

_SETTINGS = ("base_url", "requests", "timeout", "max_tokens", "extra_body")


def add_server(parser: ArgumentParser) -> None:
    """Add the options that `served_model` reads, apart from `--prompt`."""
    group = parser.add_argument_group(f"for a served model, {PREFIX}MODEL (any key is read from OPENAI_API_KEY)")
    group.add_argument("--base-url", metavar="URL", help="where the photos go, such as http://localhost:8000/v1")
    group.add_argument("--requests", type=int, metavar="N", help=f"sent at once (default: {ServedModel.requests})")
    group.add_argument(
        "--timeout", type=float, metavar="SECONDS", help=f"until it is asked again (default: {ServedModel.timeout:g})"
    )
    group.add_argument(
        "--max-tokens", type=int, metavar="N", help=f"in an answer, with reasoning (default: {ServedModel.max_tokens})"
    )
    group.add_argument("--extra-body", metavar="JSON", help='more fields for each request, such as {"seed": 1}')


def served_model(name: str | Path | None, arguments: Namespace) -> ServedModel | None:
    """Read the served model that `name` names. If it names another kind, refuse a server's options and return None."""
    settings = {key: getattr(arguments, key) for key in _SETTINGS if getattr(arguments, key) is not None}
    if name is None or not is_served(name):
        flag = next(iter(settings), "").replace("_", "-")
        require(not flag, f"--{flag} is for a served model. Name the speaker {PREFIX}MODEL.")
        return None
    if "extra_body" in settings:
        settings["extra_body"] = parse_json(settings["extra_body"], "--extra-body")
    return ServedModel(str(name), settings.pop("base_url", ""), getattr(arguments, "prompt", None), **settings)


def served_speaker(name: str | Path | None, arguments: Namespace) -> ServedModel | None:
    """Read the served model of `refgen describe`, as `served_model` does, and refuse the flags that it cannot obey."""
    model = served_model(name, arguments)
    if model:
        refuse_local_flags(
            {
                "--best": arguments.best != 1,
                "--beam": arguments.beam not in (1, None),
                "--looks": arguments.looks,
                "--rerank": arguments.rerank is not None,
                "--frequency-penalty": arguments.frequency_penalty,
                "--pragmatic": arguments.pragmatic != 1,
                "--weights": arguments.weights,
                "--data": arguments.data,
            }
        )
    return model


def refuse_local_flags(given: Mapping[str, object]) -> None:
    """Refuse the flags that only a model on this machine obeys. `given` says of each whether the user gave it."""
    for flag, is_given in given.items():
        require(not is_given, f"A served model gives one answer by its own search, so it takes no {flag}.")
