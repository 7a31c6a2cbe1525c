"""Getting a file from servers that stall, drop the line, or answer with something else."""

import logging
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import requests

from refgen import __version__
from refgen.errors import RefgenError, first_line
from refgen.files import digest

log = logging.getLogger(__name__)

PAUSES = (1.0, 3.0, 10.0)
"""Seconds before each further try at one address. A try that gets further than any before it starts them anew."""
TIMEOUT = 30.0

_MAX_PAUSE = 120
_MAX_BYTES = 2**30
_PASSING = (408, 425, 429, 500, 502, 503, 504)
_RANGE = re.compile(r"bytes ([0-9]+)-[0-9]+/([0-9]+)")

Progress = Callable[[int, int | None], None]
"""Takes the bytes so far, and the whole size if the server gives it."""


class _Setback(Exception):
    """A failure that may pass."""

    def __init__(self, cause: str, wait: int = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class Downloader:
    """Gets files from the first of several places that has them. Threads may share one.

    Each place is an address that a file's name is appended to. One that works is tried first from then on.
    """

    def __init__(self, places: Sequence[str]) -> None:
        self._places = list(places)
        self._threads = threading.local()
        self._sessions: list[requests.Session] = []
        self._closed = threading.Event()

    def __enter__(self) -> "Downloader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also ends the downloads of other threads."""
        self._closed.set()
        for session in self._sessions:
            session.close()

    def get(self, name: str, path: Path, check: Callable[[Path], object], progress: Progress | None = None) -> None:
        """`path` appears only once `check`, which raises RefgenError, has accepted the whole file."""
        failures, parts = [], {place: _part(path, place) for place in self._places}
        for place, part in parts.items():
            try:
                self._get(place + name, part, check, progress)
            except (RefgenError, _Setback) as error:
                failures.append(f"{place}{name}: {str(error).partition('. ')[0].rstrip('.')}")
                if progress and len(failures) < len(parts):
                    log.warning("%s. Trying the next address.", failures[-1])
                continue
            part.replace(path)
            for leftover in parts.values():
                leftover.unlink(missing_ok=True)
            self._places = [place, *(other for other in parts if other != place)]
            return
        raise RefgenError(f"Cannot download {path.name} ({'; '.join(failures)}).")

    def _get(self, url: str, part: Path, check: Callable[[Path], object], progress: Progress | None) -> None:
        furthest, tries = _size(part), 0
        while True:
            try:
                return self._complete(url, part, check, progress)
            except _Setback as setback:
                if _size(part) > furthest:
                    furthest, tries = _size(part), 0
                if tries == len(PAUSES):
                    raise
                pause = max(PAUSES[tries], min(setback.wait, _MAX_PAUSE))
                if progress:
                    log.info("%s: %s. Trying again in %g s.", url, setback, pause)
                if self._closed.wait(pause):
                    raise
                tries += 1

    def _complete(self, url: str, part: Path, check: Callable[[Path], object], progress: Progress | None) -> None:
        try:
            resumed = self._transfer(url, part, progress)
        except requests.Timeout as error:
            raise _Setback(f"no answer in {TIMEOUT:g} s") from error
        except requests.exceptions.SSLError as error:
            raise RefgenError("its TLS certificate was not accepted") from error
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
            raise _Setback("the connection failed") from error
        except (requests.RequestException, ValueError) as error:
            raise RefgenError(first_line(error)) from error
        try:
            check(part)
        except RefgenError as error:
            with part.open("rb") as file:
                is_page = file.read(256).lstrip().startswith(b"<")
            part.unlink()
            cause = "it sent a web page" if is_page else str(error).replace(str(part), "what it sent")
            # Pieces from before and after a change on the server do not fit together, so start again.
            raise (_Setback if resumed else RefgenError)(cause) from error

    def _transfer(self, url: str, part: Path, progress: Progress | None) -> bool:
        """Bring `part` to its end, and say whether its start is from an earlier try."""
        if self._closed.is_set():
            raise RefgenError("stopped")
        have = _size(part)
        headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={have}-"} if have else {})}
        with self._session().get(url, headers=headers, stream=True, timeout=TIMEOUT) as answer:
            if answer.status_code == 416 and have:  # nothing is left
                return True
            start, total = _extent(answer)
            if start not in (0, have):
                part.unlink(missing_ok=True)
                raise _Setback("it sent another part of the file")
            with part.open("ab" if start else "wb") as file:
                if progress:
                    progress(start, total)
                for chunk in answer.iter_content(2**16):
                    file.write(chunk)
                    if max(file.tell(), total or 0) > _MAX_BYTES:
                        part.unlink()
                        raise RefgenError(f"it is over the limit of {_MAX_BYTES:,} bytes")
                    if self._closed.is_set():
                        raise RefgenError("stopped")
                    if progress:
                        progress(file.tell(), total)
        if total and _size(part) < total:
            raise _Setback("the connection failed")
        return start > 0

    def _session(self) -> requests.Session:
        if not hasattr(self._threads, "session"):
            self._threads.session = requests.Session()
            self._threads.session.headers["User-Agent"] = f"refgen/{__version__}"
            self._sessions.append(self._threads.session)
        return self._threads.session


def _extent(answer: requests.Response) -> tuple[int, int | None]:
    """Where in the file the answer starts, and the file's size."""
    if answer.status_code == 206 and (match := _RANGE.fullmatch(answer.headers.get("Content-Range", ""))):
        return int(match[1]), int(match[2])
    if answer.status_code == 200:
        length = answer.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() and "Content-Encoding" not in answer.headers else None
    cause, wait = f"HTTP {answer.status_code}", answer.headers.get("Retry-After", "")
    if answer.status_code in _PASSING:
        raise _Setback(cause, int(wait) if wait.isdecimal() else 0)
    raise RefgenError(cause)


def _part(path: Path, place: str) -> Path:
    return path.with_name(f".{path.name}.{digest(place)[:8]}.part")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
