"""A real Slurm of one node, with its own config, key, socket and ports, so that it touches no other."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.cluster import outside_slurm, reserved_ports

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
_CONFIG = """\
ClusterName=refgen
SlurmctldHost={host}
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for as long as a credential lives.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
KillWait=300
WaitTime=1
MinJobAge=3600
GresTypes=gpu
NodeName={host} CPUs=2 RealMemory=32000 Gres=gpu:2
PartitionName=test Nodes=ALL Default=YES
"""


def why_not():
    if os.geteuid():
        return "needs root, to start Slurm's daemons"
    missing = [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]
    return f"needs {missing[0]}: install slurm-wlm and munge" if missing else None


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(0.3)


def job(number):
    """What `scontrol show job` says."""
    return dict(re.findall(r"(\w+)=(\S*)", ask("scontrol", "--oneliner", "show", "job", number)))


def _write_config(folder, ports):
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(_CONFIG.format(host=host, ports=ports, folder=folder))
    # GPUs in name only, so that jobs can ask for them.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for name in ("gpu0", "gpu1"):
        (folder / name).symlink_to(os.devnull)
    # Under cgroup v2 slurmd would ask systemd for a scope. Before `disabled` existed, v1 did nothing unless used.
    release = int(re.search(r"\d+", ask(shutil.which("slurmd", path=_PATH), "-V"))[0])
    (folder / "cgroup.conf").write_text(f"CgroupPlugin={'disabled' if release >= 24 else 'cgroup/v1'}\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    for name in ("state", "spool"):
        (folder / name).mkdir()


@contextmanager
def _daemon(folder, name, *arguments):
    with (folder / f"{name}.log").open("wb") as log:
        command = [shutil.which(name, path=_PATH), *arguments]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


@contextmanager
def running_slurm(patch):
    """Until the block ends, Slurm's commands in this process's environment go to this cluster alone."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # a socket's path is short

        def logs():
            return "\n".join(f"{path.name}:\n{path.read_text()}" for path in folder.glob("*.log"))

        for name in os.environ.keys() - outside_slurm(os.environ).keys():
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        _write_config(folder, cleanup.enter_context(reserved_ports(2)))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        cleanup.enter_context(_daemon(folder, "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files))
        wait_until((folder / "munge.socket").exists, logs)
        for name in ("slurmctld", "slurmd"):
            cleanup.enter_context(_daemon(folder, name, "-D"))
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle", logs)
        try:
            yield
        finally:
            if left := ask("squeue", "--noheader", "--format=%F").split():
                ask("scancel", *left)
                wait_until(lambda: not ask("squeue", "--noheader"), logs)
            print(logs())
