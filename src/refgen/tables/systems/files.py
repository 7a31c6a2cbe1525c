"""Writes the files of `refgen table`, and replaces none that it did not write or that was edited since."""

from pathlib import Path

from refgen.errors import require
from refgen.files import digest, read_bytes, write_text
from refgen.tables.systems.output import SystemsTable

_SUFFIXES = (".md", ".tex", ".csv")
_STAMPS = {".md": "<!-- Written by refgen table ({}) -->", ".tex": "% Written by refgen table ({})"}
"""The first line of these files. It holds the digests of all three, since a CSV file has no place for its own."""


def table_files(out: Path) -> list[Path]:
    """Name the files of `--out`, and refuse to lose any that exists. `out` may end in one of their suffixes."""
    require(out.name and not out.is_dir(), f"--out {out} is a folder. Give the files' name too, as in {out / 'table'}.")
    name = out.stem if out.suffix.lower() in _SUFFIXES else out.name
    files = [out.with_name(name + suffix) for suffix in _SUFFIXES]
    contents = {file: read_bytes(file) for file in files if file.exists()}
    stamps = b""
    for file in contents:
        if file.suffix in _STAMPS:
            stamp, _, contents[file] = contents[file].partition(b"\n")
            stamps += stamp
    for file, content in contents.items():
        require(
            digest(content).encode() in stamps,
            f"{file} exists, and is not as refgen table wrote it. Give --out another name, or delete it.",
        )
    return files


def write_files(table: SystemsTable, out: Path) -> list[Path]:
    """Write `NAME.md`, `NAME.tex` and `NAME.csv`, and return their paths."""
    files = table_files(out)
    texts = [table.markdown(), table.latex(files[0].stem), table.csv()]
    digests = " ".join(map(digest, texts))
    for file, text in zip(files, texts, strict=True):
        stamp = _STAMPS.get(file.suffix)
        write_text(file, f"{stamp.format(digests)}\n{text}" if stamp else text)
    return files
