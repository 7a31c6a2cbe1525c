"""Converts between `--key value` words and settings. It imports nothing heavy, since the command line uses it."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from refgen.errors import explain_errors, require

Overrides = Mapping[str, Any]
"""Values by the dotted names of settings. Text stays text until the parser knows the setting's type."""
OPTIONS = "speaker.options"
"""The one setting whose value is a mapping."""


def split_words(text: str) -> list[str]:
    with explain_errors(f"{text} cannot be split into words", "Check that its quotes are closed.", (ValueError,)):
        return shlex.split(text)


def read_flags(words: Sequence[str]) -> list[tuple[str, str]]:
    """Read `--key value` and `--key=value`, leaving each value as it was typed."""
    texts, rest = [], list(words)
    while rest:
        flag = rest.pop(0)
        require(flag.startswith("--"), f"'{flag}' is not an option. Write settings as --key value.")
        key, joined, text = flag[2:].partition("=")
        require(joined or (rest and not rest[0].startswith("--")), f"{flag} needs a value, like true, 3 or a name.")
        texts.append((key, text if joined else rest.pop(0)))
    return texts


def as_overrides(texts: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Give each setting its last value. A section in JSON counts as a flag for each of its settings."""
    overrides: dict[str, Any] = {}
    for key, text in texts:
        value = _value(key, text)
        if isinstance(value, dict) and "." not in key and isinstance(value.get("init_args", {}), dict):
            own = {**value.pop("init_args", {}), **value}
            overrides |= {key if name == "class_path" else f"{key}.{name}": item for name, item in own.items()}
        else:
            overrides[key] = value
    return overrides


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    return as_overrides(read_flags(words))


def _value(key: str, text: str) -> Any:
    if text in ("None", "null"):  # W&B writes the first
        return None
    if text == ".inf":  # YAML's spelling
        return "inf"
    if key == "plugins":
        return [name.strip(" '\"") for name in text.strip("[]").split(",") if name.strip()]
    with explain_errors(f"--{key} {text[:200]} is not valid JSON", "Check its quotes.", (ValueError, RecursionError)):
        return json.loads(text) if text.startswith("{") else text


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings to the names that their flags have."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = prefix if key in ("class_path", "init_args") else f"{prefix}.{key}".lstrip(".")
        flat |= flatten(value, name) if isinstance(value, dict) and name != OPTIONS else {name: value}
    return flat


def as_text(value: Any) -> str:
    """Write a value as it would be typed after its flag."""
    return value if isinstance(value, str) else json.dumps(value)


def as_flag(key: str, value: Any) -> str:
    """Write a setting as its flag and value, for people to read. Nothing is quoted for a shell."""
    return f"--{key} {as_text(value)}"
