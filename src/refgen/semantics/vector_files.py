"""GloVe, word2vec and fastText files.

gensim's reader holds a whole file in memory and names no line when it fails. So the word2vec formats are streamed
here: every row is checked, and only the wanted ones are kept. The tests hold the result to gensim's.
"""

import bz2
import codecs
import errno
import gzip
import io
import itertools
import logging
import lzma
import re
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from refgen.errors import RefgenError, first_line, require

log = logging.getLogger(__name__)

_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
_FASTTEXT = struct.pack("<i", 793712314)
_REFUSED = {
    b"PK\x03\x04": "is a zip archive. Unpack it, and give the file of vectors inside",
    b"\x80": "is a pickle, which could run code. Write it with gensim's save_word2vec_format",
    b"version https://git-lfs": "is a Git LFS pointer. Run git lfs pull",
}
_HEADER = re.compile(rb"\s*(\d+)[ \t]+(\d+)\s*")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1b]")
_PRINTABLE = re.compile(rb"[\t -~]+\r?(\n|$)")
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_CHUNK = 1 << 20
_AGAIN = "Copy or download it again."

Row = tuple[bytes, bytes, int]
"""A word, its numbers as they are stored, and its line or place in the file."""


def read_vectors(path: Path, words: Sequence[str]) -> np.ndarray:
    """`[words, width]` float32, with zeros for a word that the file lacks.

    A word takes its first row, or failing that the first that differs only in case.
    """
    try:
        with _open(path) as file:
            head = file.read(4096)
            file.seek(0)
            for start, problem in _REFUSED.items():
                require(not head.startswith(start), f"{path} {problem}.")
            if head.startswith(_FASTTEXT):
                return _fasttext_model(path, file, words)
            if shape := _binary_shape(head):
                return _select(path, words, _binary_rows(path, file, *shape), _binary_numbers, "vector")
            return _select(path, words, _text_rows(path, _lines(path, file, head)), _text_numbers, "line")
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, UnicodeError) as error:
        raise RefgenError(f"{path} is cut short or damaged ({first_line(error)}). {_AGAIN}") from error
    except OSError as error:
        raise RefgenError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def _open(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        head = file.read(8)
    opener = next((opener for start, opener in _COMPRESSED.items() if head.startswith(start)), open)
    return opener(path, "rb")


def _select(
    path: Path, words: Sequence[str], rows: Iterable[Row], parse: Callable[[bytes], np.ndarray], unit: str
) -> np.ndarray:
    wanted = {word.encode(): index for index, word in enumerate(words)}
    found: dict[int, np.ndarray] = {}
    exact, width = set(), 0
    for word, numbers, place in rows:
        lower = word.lower() if word.isascii() else word.decode(errors="replace").lower().encode()
        index = wanted.get(lower, wanted.get(word))
        if width and (index is None or index in exact or (index in found and word not in wanted)):
            continue
        where = f"{path}, {unit} {place}: the vector of '{word.decode(errors='replace')[:40]}'"
        try:
            vector = parse(numbers)
        except ValueError as error:
            raise RefgenError(f"{where} is not all numbers ({first_line(error)}). Mend that {unit}.") from error
        require(np.isfinite(vector).all(), f"{where} is not finite. Remove it, or train the vectors again.")
        width = len(vector)
        if index is not None:
            found[index] = vector
            if word in wanted:
                exact.add(index)
    require(width, f"{path} holds no vectors. {_AGAIN}")
    table = np.zeros((len(words), width), np.float32)
    for index, vector in found.items():
        table[index] = vector
    return table


def _lines(path: Path, file: BinaryIO, head: bytes) -> Iterator[bytes]:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return map(str.encode, io.TextIOWrapper(file, "utf-16"))
    require(
        b"\0" not in head,
        f"{path} is not text, and lacks the first line of a binary word2vec file (the count and the width). "
        "Give a GloVe, word2vec or fastText file.",
    )
    require(
        b"\n" in head or b"\r" not in head[:-1],
        f"{path} ends its lines with a carriage return alone. Save it with Unix or Windows line endings.",
    )
    return itertools.chain([file.readline().removeprefix(codecs.BOM_UTF8)], file)


def _text_rows(path: Path, lines: Iterable[bytes]) -> Iterator[Row]:
    promised, width, count, line = None, 0, 0, b"\n"
    for number, line in enumerate(lines, 1):
        if not (fields := line.split()):
            continue
        if not width and (header := _HEADER.fullmatch(line)):
            promised, width = int(header[1]), int(header[2])
            continue
        width = width or len(fields) - 1
        require(
            width > 1, f"{path}, line {number}: this is not a word and its numbers, apart by spaces. Check the file."
        )
        count += 1
        if len(fields) == width + 1:
            yield fields[0], line.lstrip()[len(fields[0]) :], number
        elif not _has_odd_word(line, fields, width):
            raise RefgenError(
                f"{path}, line {number}: the row has {len(fields) - 1} numbers where {width} are due. "
                + ("Mend or remove that line." if line.endswith(b"\n") else f"The file is cut short. {_AGAIN}")
            )
    if promised is not None:
        require(count >= promised, f"{path} is cut short: it has {count:,} of its {promised:,} vectors. {_AGAIN}")
        require(
            count == promised,
            f"{path} has {count:,} vectors, and its first line says {promised:,}. Mend or remove that line.",
        )
    if count and not line.endswith(b"\n"):
        log.warning("%s does not end with a line break, so it may be cut short.", path)


def _has_odd_word(line: bytes, fields: list[bytes], width: int) -> bool:
    """Whether a row is whole, and its word is blank or holds spaces, as a few of GloVe's do."""
    if len(fields) <= width:
        return len(fields) == width and line[:1].isspace()
    return not _NUMBER.fullmatch(fields[1]) and all(map(_NUMBER.fullmatch, fields[-width:]))


def _text_numbers(numbers: bytes) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.array([float(field) for field in numbers.decode(errors="replace").split()], np.float32)


def _binary_shape(head: bytes) -> tuple[int, int] | None:
    first, _, rest = head.partition(b"\n")
    header, numbers = _HEADER.fullmatch(first), rest.strip().split(None, 1)[-1:]
    if header and numbers and (_CONTROL.search(rest) or not _PRINTABLE.match(numbers[0])):
        return int(header[1]), int(header[2])
    return None


def _binary_rows(path: Path, file: BinaryIO, count: int, width: int) -> Iterator[Row]:
    file.readline()
    buffer, start, size = b"", 0, 4 * width
    for place in range(1, count + 1):
        while (space := buffer.find(b" ", start)) < 0 or len(buffer) <= space + size:
            more = file.read(_CHUNK)
            require(more, f"{path} is cut short: it has {place - 1:,} of its {count:,} vectors. {_AGAIN}")
            buffer, start = buffer[start:] + more, 0
        yield buffer[start:space].lstrip(b"\n"), buffer[space + 1 : space + 1 + size], place
        start = space + 1 + size
    require(
        not (buffer[start:] + file.read(_CHUNK)).strip(),
        f"{path} goes on after the {count:,} vectors of {width} numbers that its first line promises. {_AGAIN}",
    )


def _binary_numbers(numbers: bytes) -> np.ndarray:
    return np.frombuffer(numbers, "<f4")


@contextmanager
def _plain_bin(path: Path, file: BinaryIO) -> Iterator[Path]:
    """`file` as an uncompressed .bin. gensim goes by the name, and misreads a compressed model's numbers."""
    if path.resolve().suffix == ".bin" and isinstance(file, io.BufferedReader):
        yield path.resolve()
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder) / "model.bin"
        try:
            with plain.open("wb") as copy:
                shutil.copyfileobj(file, copy, _CHUNK)
        except OSError as error:
            require(
                error.errno not in (errno.ENOSPC, errno.EDQUOT),
                f"There is no room to unpack {path} in {plain.parents[1]}. Unpack it elsewhere, or set $TMPDIR.",
            )
            raise
        yield plain


def _fasttext_model(path: Path, file: BinaryIO, words: Sequence[str]) -> np.ndarray:
    """fastText's own .bin, which gensim must load whole. Its subwords give every word a vector."""
    from gensim.models.fasttext import load_facebook_vectors

    try:
        with _plain_bin(path, file) as plain:
            model = load_facebook_vectors(str(plain))
    except (AssertionError, ValueError, struct.error, NotImplementedError) as error:
        raise RefgenError(
            f"{path} is a fastText model that is cut short or that gensim cannot read ({first_line(error)}). "
            "Copy it again, or give its .vec file."
        ) from error
    table = np.array([model[word] if word in model else np.zeros(model.vector_size) for word in words], np.float32)
    require(np.isfinite(table).all(), f"{path} holds vectors that are not finite. Train them again.")
    return table
