"""What is downloaded on first use: once, under a lock, and without a word on stdout."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import filelock

from refgen.errors import RefgenError, first_line, require, suggestion

log = logging.getLogger(__name__)

VECTOR_NAMES = (
    *(f"glove-wiki-gigaword-{width}" for width in (50, 100, 200, 300)),
    *(f"glove-twitter-{width}" for width in (25, 50, 100, 200)),
    "word2vec-google-news-300",
    "fasttext-wiki-news-subwords-300",
)
"""The models of gensim's downloader that are keyed by plain English words."""
_SILENT_SECONDS = 60


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refgen"


@contextmanager
def downloading(folder: Path) -> Iterator[None]:
    """Wait for others who download into `folder`. Neither gensim nor nltk sets a timeout of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    before = socket.getdefaulttimeout()
    with filelock.FileLock(folder / ".lock"), redirect_stdout(sys.stderr):
        socket.setdefaulttimeout(_SILENT_SECONDS)
        try:
            yield
        finally:
            socket.setdefaulttimeout(before)


def fetch_vectors(name: str) -> Path:
    """The file of one of `VECTOR_NAMES`, in gensim's own folder. One that is there needs no network."""
    require(
        name in VECTOR_NAMES,
        f"There are no word vectors named '{name}'. Use {', '.join(VECTOR_NAMES)}.{suggestion(name, VECTOR_NAMES)}",
    )
    from gensim import downloader

    path = Path(downloader.BASE_DIR) / name / f"{name}.gz"
    if not path.is_file():
        log.info("Downloading %s to %s.", name, path.parent)
        try:
            with downloading(Path(downloader.BASE_DIR)):
                if not path.is_file():
                    downloader.load(name, return_path=True)
        except Exception as error:  # gensim raises Exception itself
            raise RefgenError(
                f"The word vectors {name} cannot be downloaded ({first_line(error)}). Run refgen fetch where there "
                f"is a network and copy {path.parent} here, or give a file of vectors. $GENSIM_DATA_DIR moves it."
            ) from error
    require(path.is_file(), f"{path} is missing. Delete {path.parent}, and it will be downloaded again.")
    return path
