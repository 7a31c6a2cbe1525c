"""One writer for each folder, also where machines share it over a network."""

import errno
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from refgen.errors import RefgenError, require

log = logging.getLogger(__name__)

LOCK = ".lock"
"""What the name of each file of a lock starts with."""
_LEASE = f"{LOCK}.lease"
_LEASE_SECONDS = 60.0
_SECONDS_BETWEEN_RENEWALS = 1.0
_NO_SYSTEM_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_held: dict[Path, bytes | None] = {}


class Busy(RefgenError):
    """A living process holds the folder."""


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Be the only writer of `folder`. If there is another, raise `Busy`, or `wait` for it to end.

    NFS and Lustre are often mounted so that the system's locks fail, or hold on one machine only. So the holder
    keeps renewing a lease in the folder too. That of a dead process is taken over: at once on its own machine, and
    from another after a minute without renewal.
    """
    with _acquired(folder, wait):
        key = folder.resolve()
        _held[key] = _lease_content(key)
        try:
            yield
        finally:
            del _held[key]


def require_held(folder: Path) -> None:
    """Before writing: stop if this process stood still for so long that another has taken its lock over."""
    key = folder.resolve()
    require(
        key not in _held or _lease_content(key) == _held[key],
        f"This process has lost its lock on {folder}, so it writes nothing more there. "
        "If no other is at work on it, run the same command again.",
    )


def _acquired(folder: Path, wait: bool) -> ExitStack:
    announced = False
    while True:
        try:
            with ExitStack() as attempt:
                _acquire(folder, attempt)
                return attempt.pop_all()
        except OSError as error:
            fix = "Free some space or choose a folder you can write to."
            raise RefgenError(f"Cannot write {folder}: {error.strerror or error}. {fix}") from error
        except Busy:
            if not wait:
                raise
        if not announced:
            log.info("Waiting for the process that is writing %s.", folder)
        announced = True
        time.sleep(_SECONDS_BETWEEN_RENEWALS)


def _acquire(folder: Path, held: ExitStack) -> None:
    busy = Busy(f"Another process is writing {folder}. Wait for it, or use another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:  # all that earlier releases look at
        held.enter_context(filelock.FileLock(folder / LOCK, timeout=0, fallback_to_soft=False))
    except filelock.Timeout:
        if not (folder / _LEASE).exists():  # else the lease decides: a server may keep a dead machine's lock
            raise busy from None
    except OSError as error:
        if error.errno not in _NO_SYSTEM_LOCKS:
            raise
    lease = filelock.SoftFileLease(
        folder / _LEASE, lease_duration=_LEASE_SECONDS, heartbeat_interval=_SECONDS_BETWEEN_RENEWALS
    )
    first, start, announced = _renewed(folder), time.monotonic(), False
    while True:
        try:
            held.enter_context(lease.acquire(timeout=_SECONDS_BETWEEN_RENEWALS / 4))
            return
        except filelock.Timeout:
            waited = time.monotonic() - start
        if _renewed(folder) not in (first, None):
            raise busy
        require(
            waited < 2 * _LEASE_SECONDS,
            f"{folder / _LEASE} is not renewed and cannot be taken over. If nothing is writing there, delete it.",
        )
        if waited > 3 * _SECONDS_BETWEEN_RENEWALS and not announced:
            log.info("%s is locked by a process that seems dead. Giving it %g seconds.", folder, _LEASE_SECONDS)
            announced = True


def _renewed(folder: Path) -> int | None:
    try:
        with (folder / _LEASE).open("rb") as file:  # opening makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def _lease_content(folder: Path) -> bytes | None:
    try:
        return (folder / _LEASE).read_bytes()
    except FileNotFoundError:
        return None
