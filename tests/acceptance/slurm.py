"""A private Slurm cluster of two nodes on loopback, which lives in one folder."""

import contextlib
import getpass
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.ranks import HOST, LOOPBACK

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2,bf_interval=2
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
NodeName=one NodeHostname={host} NodeAddr={address} Port={ports[1]} CPUs=2 RealMemory=2000
NodeName=two NodeHostname={host} NodeAddr={address} Port={ports[2]} CPUs=2 RealMemory=2000
PartitionName=batch Nodes=ALL Default=YES State=UP
"""


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


@contextlib.contextmanager
def started(command, log, **options):
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def slurm_cluster(folder):
    """Gives a function that runs one of Slurm's commands and returns what it printed."""
    ports, host = [free_port() for _ in range(3)], socket.gethostname().partition(".")[0]
    config = _CONFIG.format(
        folder=folder, host=host, address=HOST, ports=ports, user=getpass.getuser()
    )
    (folder / "slurm.conf").write_text(config)
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    environment = os.environ | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "PET_LOCAL_ADDR": HOST,
    }

    def slurm(*command, cwd=folder):
        return subprocess.check_output(command, env=environment, cwd=cwd, text=True).strip()

    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "-F", "-f", *(f"--{k}={folder}/munge.{v}" for k, v in files.items())]
    with contextlib.ExitStack() as daemons:

        def start(*command):
            daemons.enter_context(started(command, folder / "daemons.log", env=environment))

        start(*munged)
        wait_until((folder / "munge.socket").exists, 10)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "one")
        start("slurmd", "-D", "-N", "two")
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%D %t") == "2 idle", 40)
        try:
            yield slurm
        finally:
            slurm("scancel", "--partition=batch")
            wait_until(lambda: not slurm("squeue", "--noheader"), 90)
