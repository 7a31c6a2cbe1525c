"""Other processes for tests of kills and ranks. They are forked from one that has imported torch, which takes long."""

import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

from refgen.cli.main import main
from refgen.decoding import Greedy
from refgen.runs import checkpoint
from refgen.strategies import Listening, SpeakerListenerReinforcer, Strategy
from refgen.strategies.listening import NegativeBatch
from refgen.training import datamodule
from refgen.training.callbacks.checkpoints import Checkpoints
from refgen.training.distributed.launch import reserved_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["refgen.jobs.pipeline", "torch._dynamo", "torch.distributed.optim"])
_SECONDS = 600


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def column(run, name):
    return [float(row[name]) for row in run.metrics() if name in row]


def assert_same_run(first, second):
    """Every bit of both checkpoints' weights and of the optimiser, and every character of the metrics."""
    for name in ("last", "best"):
        one = torch.load(getattr(first, name), weights_only=True)
        other = torch.load(getattr(second, name), weights_only=True)
        assert one["global_step"] == other["global_step"]
        torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
        optimizers = zip(one.get("optimizer_states", []), other.get("optimizer_states", []), strict=True)
        for optimizer, other_optimizer in optimizers:
            torch.testing.assert_close(optimizer["state"], other_optimizer["state"], rtol=0, atol=0)
    assert first.metrics_file.read_text() == second.metrics_file.read_text()


@contextmanager
def reserved_ports(count):
    with ExitStack() as stack:
        yield [stack.enter_context(reserved_port()) for _ in range(count)]


def outside_slurm(environment):
    """A test that runs inside someone's job must not requeue it."""
    return {key: value for key, value in environment.items() if not key.startswith(("SLURM", "SBATCH", "SRUN"))}


def _child(work, arguments, log, environment):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), 2)
    sys.exit(work(*arguments))


def start(work, *arguments, log):
    environment = outside_slurm(os.environ) | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    process = _CONTEXT.Process(target=_child, args=(work, arguments, log, environment))
    process.start()
    return process


def finish(*processes):
    """Their exit statuses."""
    try:
        for process in processes:
            process.join(_SECONDS)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def refgen(*arguments):
    return main([str(argument) for argument in arguments])


@contextmanager
def at_step(step, act):
    """Call `act` once, inside the first training step from `step` on."""
    real = Strategy.training_step
    pending = [act]

    def training_step(self, batch, batch_idx):
        if self.global_step >= step and pending:
            pending.pop()()
        return real(self, batch, batch_idx)

    with mock.patch.object(Strategy, "training_step", training_step):
        yield


def signalled(step, number):
    return at_step(step, lambda: signal.raise_signal(number))


def killed_after_calls(command, step, calls):
    """SIGKILL, so many function calls after `step` begins: a moment as arbitrary as a timer's, but repeatable."""
    left = iter(range(calls))

    def count(*_):
        if next(left, None) is None:
            signal.raise_signal(signal.SIGKILL)

    with at_step(step, lambda: sys.setprofile(count)):
        return refgen(*command)


def killed_while_saving(command, step, name):
    """SIGKILL when part of the next checkpoint called `name` is on disk."""
    real = checkpoint.atomic_file

    @contextmanager
    def atomic_file(path):
        with real(path) as file:
            yield file
            if path.name == name:
                file.truncate(random.Random(step).randrange(file.tell()))
                signal.raise_signal(signal.SIGKILL)

    with at_step(step, mock.patch.object(checkpoint, "atomic_file", atomic_file).start):
        return refgen(*command)


def with_disk_filling(command, step, size):
    """From `step` on, the system refuses to let a file grow beyond `size` bytes."""
    import resource

    with at_step(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))):
        return refgen(*command)


@contextmanager
def same_draws():
    """slr's samples and negatives as functions of the referent, whichever rank holds it."""
    draw = Listening.draw_wrong
    prepare = SpeakerListenerReinforcer.prepare

    def draw_wrong(self, batch):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            whole = draw(self, self.trainer.datamodule.train.batch(torch.arange(len(self.negatives.targets))))
        return NegativeBatch(
            {key: rows[batch.rows] for key, rows in whole.features.items()}, whole.expressions[batch.rows]
        )

    def greedily(self, context):
        prepare(self, context)
        self.search = Greedy()

    with (
        mock.patch.object(Listening, "draw_wrong", draw_wrong),
        mock.patch.object(SpeakerListenerReinforcer, "prepare", greedily),
    ):
        yield


def observed(command, record, fixed=False, validation_batch=512, stop_at=None):
    """Run `command`, and store its status, each step's gradient and token factor, and the weights that it ends with."""
    seen = {"gradients": [], "per_token": []}
    real = Checkpoints.on_train_epoch_end

    def before_step(self, *_):
        seen["gradients"].append(torch.cat([p.grad.flatten() for p in self.parameters() if p.grad is not None]))
        seen["per_token"].append(float(self.per_token(torch.ones(()))))

    def epoch_end(self, trainer, module):
        seen["weights"] = torch.cat([p.detach().flatten() for p in module.parameters() if not isinstance(p, DTensor)])
        real(self, trainer, module)

    with (
        mock.patch.object(Checkpoints, "on_before_optimizer_step", lambda _, __, module, ___: before_step(module)),
        mock.patch.object(Checkpoints, "on_train_epoch_end", epoch_end),
        mock.patch.object(datamodule, "_VALIDATION_BATCH", validation_batch),
        same_draws() if fixed else at_step(0, lambda: None),
        signalled(stop_at or 10**9, signal.SIGTERM),
    ):
        seen["status"] = refgen(*command)
    torch.save(seen, record)


def as_rank(rank, cases, ports, folder):
    """Be one of two ranks, as torchrun would start it, for each case in turn. Only the second gets any signal."""
    for (name, (command, options)), port in zip(cases.items(), ports, strict=True):
        nodes = options.pop("nodes", 1)
        place = {"LOCAL_RANK": rank, "NODE_RANK": 0} if nodes == 1 else {"LOCAL_RANK": 0, "NODE_RANK": rank}
        os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
        os.environ["MASTER_PORT"] = str(port)
        if rank == 0:
            options.pop("stop_at", None)
        devices = [f"--trainer.devices={2 // nodes}", f"--trainer.num_nodes={nodes}"]
        observed([*command, *devices], folder / f"{name}.{rank}.pt", **options)


def on_two_ranks(cases, folder, log, work=as_rank):
    """Run every case on one pair of processes, and give their exit statuses."""
    with reserved_ports(len(cases)) as ports:
        return finish(*(start(work, rank, cases, ports, folder, log=log) for rank in range(2)))


def as_rank_under_nccl(*arguments):
    """Be a rank on which Lightning's loops take the branch for NCCL, though the ranks still speak Gloo."""
    with mock.patch("pytorch_lightning.loops.utilities.dist", SimpleNamespace(get_backend=lambda: "nccl")):
        as_rank(*arguments)


def alone(cases, folder):
    for name, (command, options) in cases.items():
        observed(command, folder / f"{name}.alone.pt", **options)


def _ranks_once_under_way(run):
    """The processes that this one has started as ranks, once they have saved a step."""
    while not run.last.exists():
        time.sleep(0.05)
    return sorted(multiprocessing.active_children(), key=lambda process: process.name)


def disturbed_launch(command, run, act):
    """Run `command`, which starts its own ranks, and disturb it once the training is under way."""
    acts = {
        "kill a rank": lambda ranks: ranks[1].kill(),
        "warn the launcher": lambda ranks: os.kill(os.getpid(), signal.SIGUSR1),
        "kill the launcher": lambda ranks: os.kill(os.getpid(), signal.SIGKILL),
    }
    threading.Thread(target=lambda: acts[act](_ranks_once_under_way(run)), daemon=True).start()
    return refgen(*command)
