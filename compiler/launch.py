"""`shardwright run`: starts every rank of a compiled program on this machine, with torchrun."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardwright.backends.runtime.errors import counted
from shardwright.ir.diagnostics import Location, UserError

LOOPBACK = "127.0.0.1"


def run(out: Path, flags: Sequence[str]) -> int:
    """Trains the program in `out`, passing `flags` to its train.py. Returns the exit status."""
    ranks = world_size(out)
    script = out.absolute() / "train.py"
    if {"-h", "--help"} & set(flags):
        return subprocess.run([sys.executable, script, "--help"], check=False).returncode
    if not any(flag.partition("=")[0] == "--device" for flag in flags):
        import torch

        gpus = torch.cuda.device_count()
        if gpus < ranks:
            found = f"{counted(gpus, 'GPU', zero='no')} for {counted(ranks, 'rank')}"
            print(f"This machine has {found}, so training runs on the CPU.", flush=True)
            flags = ["--device", "cpu", *flags]
    return _torchrun(script, ranks, flags)


def start_in_background(
    script: Path, ranks: int, flags: Sequence[str], log: Path
) -> subprocess.Popen[bytes]:
    """Starts `script` as `run` starts train.py, printing to `log`. SIGTERM ends all its ranks."""
    command = [sys.executable, "-P", "-m", __name__, str(script), str(ranks), *flags]
    with log.open("wb") as output:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


def world_size(out: Path) -> int:
    manifest = out / "manifest.json"
    if not (manifest.is_file() and (out / "train.py").is_file()):
        programs = sorted(str(path.parent) for path in out.glob("*/manifest.json"))
        raise UserError(
            f"there is no compiled program in {out}",
            at=Location("command line", text=str(out)),
            note="there are programs in\n" + "\n".join(programs) if programs else None,
            help="name the folder that `compile conf=...` wrote",
        )
    try:
        ranks = json.loads(manifest.read_bytes())["world_size"]
    except (OSError, ValueError, KeyError, TypeError):
        ranks = None
    if not isinstance(ranks, int) or ranks < 1:
        at = Location(str(manifest))
        raise UserError("the manifest gives no `world_size`", at=at, help="compile again")
    return ranks


def _set_environment(ranks: int) -> None:
    # torchrun would give each rank one thread, however many cores there are.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))
    # Left alone, gloo listens on the host name's address, which a laptop may not resolve.
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def _torchrun(script: Path, ranks: int, flags: Sequence[str]) -> int:
    """Runs torchrun in this process, where it gets our signals and we get the ranks' statuses."""
    _set_environment(ranks)
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # It logs a line for each rank that it stops, which would bury the program's own message.
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="shardwright-") as logs:
        arguments = torchrun.parse_args(
            [
                f"--nproc-per-node={ranks}",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint={LOOPBACK}:0",  # port 0: any that is free
                f"--local-addr={LOOPBACK}",
                f"--log-dir={logs}",
                str(script),
            ]
        )
        arguments.training_script_args = list(flags)
        try:
            torchrun.run(arguments)
        except ChildFailedError as error:
            return _report({rank: failure.exitcode for rank, failure in error.failures.items()})
        except SignalException as error:
            print(f"Stopped by {error.sigval.name}.", file=sys.stderr)
            return 1
        finally:
            logging.disable(logging.NOTSET)
    return 0


def _report(statuses: Mapping[int, int]) -> int:
    if 2 in statuses.values():  # The program has said what is wrong with its input.
        return 2
    # torchrun ends the surviving ranks with SIGTERM, so those are not the cause.
    causes = [rank for rank, status in statuses.items() if status != -signal.SIGTERM]
    rank = next(iter(causes or statuses))
    status = statuses[rank]
    ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
    hint = " (the system may have run out of memory)" if status == -signal.SIGKILL else ""
    print(f"error: rank {rank} {ending}{hint}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(_torchrun(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
