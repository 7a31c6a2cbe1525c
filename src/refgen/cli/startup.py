"""Keeps the start and the end of a command's process short."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

OPENMP = {"GOMP_SPINCOUNT": "3000"}
"""By default a waiting thread spins a hundred times as long, on the core that the thread it waits for needs."""


def tune_process() -> None:
    """Set OpenMP's variables unless the user has, and spare the process its last search for garbage.

    Call it before torch is imported, which is when OpenMP reads them.
    """
    if not any(name in os.environ for name in (*OPENMP, "OMP_WAIT_POLICY")):
        os.environ.update(OPENMP)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Freeze all objects, unless Triton 3.9 or later is loaded, which would print its frozen ones as leaks."""
    triton_version = getattr(sys.modules.get("triton"), "__version__", "0.0")
    major, minor, *_ = triton_version.split(".")
    if (int(major), int(minor)) >= (3, 9):
        gc.unfreeze()
    else:
        gc.freeze()


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Keep the garbage collector away from the block's imports of torch and Lightning, and from what they create.

    They create about a million objects that live until the end, and every full collection would walk them all.
    """
    if "torch" in sys.modules:  # The caller is a program of the user's, whose objects must stay collectable.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
