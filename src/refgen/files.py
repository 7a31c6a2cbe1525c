"""Atomic writes, digests and versioned JSON."""

import hashlib
import json
import os
import re
import shutil
import uuid
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from refgen.errors import RefgenError, first_line
from refgen.locks import LOCK, locked  # noqa: F401 - released under this name

MAX_JSON_NESTING = 100

_PARTIAL = ".partial"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_UP_AND_DOWN = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL}")


def _cannot_write(path: Path, error: OSError) -> RefgenError:
    return RefgenError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose a folder you can write to."
    )


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` once it is whole and on disk, or not at all."""
    partial = _partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of the absent or empty `path` once it is whole."""
    target = path.resolve()
    partial = _partial_name(target)
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(target)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left half-written in `folder`. Hold its lock."""
    for leftover in folder.glob(f".*{_PARTIAL}"):
        leftover.unlink(missing_ok=True)


def is_vacant(folder: Path) -> bool:
    """Whether `folder` is absent or holds nothing but our own lock and half-written files."""
    if not folder.exists():
        return True
    return folder.is_dir() and all(p.name.startswith(LOCK) or p.suffix == _PARTIAL for p in folder.iterdir())


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RefgenError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def decode_text(content: bytes, name: str | Path) -> str:
    """UTF-8 text, or UTF-16 as Windows saves it, with or without a byte-order mark."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RefgenError(f"{name} is not UTF-8 text (line {line}, byte {error.start}). Save it as UTF-8.") from error


def parse_json(content: bytes | str, name: str | Path, *, first_line_number: int = 1, **options: Any) -> Any:
    """`options` go to `json.loads`."""
    text = content if isinstance(content, str) else decode_text(content, name)
    if _nesting(text) > MAX_JSON_NESTING:
        raise RefgenError(
            f"{name} nests lists and objects deeper than the limit of {MAX_JSON_NESTING}. "
            "Check that it is the right file."
        )
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise RefgenError(
            f"{name} is not valid JSON at line {error.lineno + first_line_number - 1}, column {error.colno} "
            f"({error.msg}). Correct it there or, if the file was cut short, copy it again."
        ) from error
    except (RecursionError, ValueError) as error:
        raise RefgenError(f"{name} cannot be read as JSON ({first_line(error)}). Check the file.") from error


def _nesting(text: str) -> int:
    """The depth of JSON text, found without parsing it."""
    marks = re.sub(rb"\\.", b"", text.encode(errors="replace")).translate(None, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(array("b", brackets.translate(_UP_AND_DOWN))), default=0)


def check_format(content: Any, newest: int, name: str | Path) -> None:
    """Refuse stored content that has no format version, or one from a later release."""
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise RefgenError(f"{name} was not written by refgen: it has no format version. Check the path.")
    if version > newest:
        raise RefgenError(f"{name} has format {version}, and this refgen reads up to {newest}. Upgrade refgen.")


def read_versioned(path: Path, newest: int, keys: tuple[str, ...]) -> dict[str, Any]:
    """One of our own JSON files, which must hold `keys`."""
    content = parse_json(read_bytes(path), path)
    check_format(content, newest, path)
    for key in keys:
        if key not in content:
            raise RefgenError(f"{path} is damaged: it has no '{key}'. Restore it, or build its folder again.")
    return dict(content)


def digest(*parts: bytes | str) -> str:
    """Sixteen hex digits that identify the content."""
    state = hashlib.sha256()
    for part in parts:
        content = part.encode() if isinstance(part, str) else part
        state.update(len(content).to_bytes(8, "little"))
        state.update(content)
    return state.hexdigest()[:16]
