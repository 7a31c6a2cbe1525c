"""Starts the ranks of a run on several devices.

Lightning's own launcher would repeat the whole command line in each rank, be it a pipeline, a sweep or a notebook.
"""

import logging
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.multiprocessing
from torch.multiprocessing import ProcessContext, ProcessExitedException

from refgen.errors import RefgenError, require
from refgen.features.hardware import limit_threads
from refgen.notices import showing_notices
from refgen.training.distributed.environment import RankLost
from refgen.training.signals import StopRequests, stop_with_parent

_MEETING_PLACE = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
_LOOPBACK = "127.0.0.1"
_SECONDS_BETWEEN_POLLS = 0.2


def launch(work: Callable[[], None], devices: int, nodes: int, requests: StopRequests) -> None:
    """Run the picklable `work` in one new process for each device, and pass any request to stop on to them.

    When one fails, torch ends the others, and its error is raised here.

    Args:
        work: What each rank does.
        devices: The number of ranks on this machine.
        nodes: The number of machines. With several, the environment must say where they meet.
        requests: This process's signals.
    """
    require(
        nodes == 1 or all(name in os.environ for name in _MEETING_PLACE),
        f"trainer.num_nodes is {nodes}, and nothing has started the other machines. Use --on slurm, srun or "
        f"torchrun, or run this on each of them with {', '.join(_MEETING_PLACE)} set.",
    )
    error_queue = multiprocessing.get_context("spawn").SimpleQueue()
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    requests.held = True
    with reserved_port() as port:
        meeting_place = {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port), "NODE_RANK": "0"} if nodes == 1 else {}
        ranks = torch.multiprocessing.start_processes(
            _as_rank, args=(work, devices, meeting_place, error_queue), nprocs=devices, join=False
        )
        bad_exit = _wait_for(ranks, requests)
    errors = []
    while not error_queue.empty():
        errors.append(error_queue.get())
    _raise_cause(errors, bad_exit, signalled=bool(requests.received))


@contextmanager
def reserved_port() -> Iterator[int]:
    """Find a free port, and keep the system from handing it to another program until the block ends.

    The first rank listens only after seconds of imports. It can share the port with a socket that never listens.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_LOOPBACK, 0))
        yield holder.getsockname()[1]


def _wait_for(ranks: ProcessContext, requests: StopRequests) -> ProcessExitedException | None:
    """Wait until every rank has ended. Returns torch's account of the first that ended badly, if one did."""
    try:
        while not ranks.join(_SECONDS_BETWEEN_POLLS):
            if requests.received:
                for process in ranks.processes:
                    process.terminate()  # This sends SIGTERM, on which a rank saves and stops.
    except ProcessExitedException as bad_exit:
        return bad_exit
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()
    return None


def _raise_cause(errors: list[BaseException], bad_exit: ProcessExitedException | None, signalled: bool) -> None:
    """Raise the error that best explains why the ranks ended, if any does.

    Args:
        errors: What the ranks raised.
        bad_exit: The first exit with a status other than 0.
        signalled: Whether this process was asked to stop, which its caller reports.
    """
    for error in errors:
        if isinstance(error, RefgenError) and not isinstance(error, RankLost):
            raise error
    if signalled:
        return
    # Once a rank has died, torch stops the others by a signal. That is no request to stop this process.
    if bad_exit and bad_exit.exit_code < 0:
        raise RankLost(f"Rank {bad_exit.error_index} has stopped: signal {-bad_exit.exit_code} ended it")
    if bad_exit:
        losses = [error for error in errors if isinstance(error, RankLost)]
        raise losses[0] if losses else RankLost(f"A rank has stopped ({bad_exit})")
    if errors:  # The ranks themselves were told to stop.
        raise errors[0]


def _as_rank(
    local_rank: int, work: Callable[[], None], devices: int, meeting_place: dict[str, str], error_queue: Any
) -> None:
    """Do the work as one rank, and send an error that is meant for the user to the launcher."""
    os.environ.update(meeting_place, LOCAL_RANK=str(local_rank))
    stop_with_parent()
    limit_threads(devices)
    try:
        with showing_notices(quiet=local_rank > 0):
            work()
    except (RefgenError, KeyboardInterrupt) as error:
        error_queue.put(error)
        sys.exit(1 if isinstance(error, RefgenError) else 0)
