"""Run a function or an emitted program on several ranks of this machine.

`run_ranks` and `run_program` fork the test process, so ranks start in milliseconds and may run
closures. `torchrun` starts the real launcher.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import json
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import bytecode
from tests.support.strict import Operation, Referee, StrictBackend, Violation

HOST = "127.0.0.1"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TIMEOUT = 600
"""Seconds. Only a backstop: the strict backend finds a deadlock without a clock."""
GRACE = 5
"""Seconds that the other ranks get to explain a failure that does not explain itself."""
DUMP_STACK = signal.SIGUSR2
# Ranks would each import these on first use, which takes seconds.
LAZY_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.elastic.multiprocessing.errors",
    "torch.fx.experimental.symbolic_shapes",
    "fsspec",
    "numpy.random",
    "safetensors.torch",
    "tqdm.auto",
)


@dataclass(eq=False)
class RankFailure(Exception):
    """The first failure of a run that was not caused by another."""

    rank: int | None
    """None where no single rank is at fault: a deadlock, a mismatch or a timeout."""
    status: int
    """The rank's exit status; minus the signal's number if one killed it."""
    traceback: str
    output: str = ""
    """What all ranks printed, in the order of their ranks."""

    def __str__(self):
        who = "the run" if self.rank is None else f"rank {self.rank}"
        output = f"\noutput:\n{self.output}" if self.output else ""
        return f"{who} failed with status {self.status}\n{self.traceback}{output}"

    @property
    def is_echo(self):
        """Whether gloo only noticed that another rank has gone."""
        return any(words in self.traceback for words in ("by peer", "Broken pipe"))


@dataclass
class _Result:
    value: object


def run_ranks(world_size, function, *args, strict=True, timeout=TIMEOUT, start="fork"):
    """Call `function(*args)` on each rank, in torchrun's environment, and return the results.

    The function joins and leaves the process group itself. What the ranks print is printed here
    afterwards. If one fails, the rest are killed and `RankFailure` is raised.

    CUDA does not survive a fork, so its ranks need `start="forkserver"` and arguments that pickle.
    """
    _warm_up()
    with tempfile.TemporaryDirectory(prefix="ranks-") as folder:
        logs = [Path(folder, f"{rank}.log") for rank in range(world_size)]
        try:
            results = _launch(logs, functools.partial(function, *args), strict, timeout, start)
        except RankFailure as failure:
            failure.output = _read(logs)
            raise failure from None
        print(_read(logs), end="")
        return results


def run_program(out, *argv, strict=True, around=None, timeout=TIMEOUT):
    """Run `out/train.py` as `__main__` on the CPU, on as many ranks as it was compiled for.

    `around(train)` runs in each rank with the program's modules importable, and must call
    `train()`, which returns the script's globals. Returns what `around` returned on each rank.
    """
    script = Path(out).resolve() / "train.py"
    enter = program_entry(script.parent)

    def train():
        try:
            return runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise

    def main():
        sys.argv = [str(script), "--device", "cpu", *map(str, argv)]
        enter()
        if strict:
            StrictBackend.current.watch(importlib.import_module("runtime.optimizer").Optimizer)
        if around:
            return around(train)
        train()

    return run_ranks(_world_size(out), main, strict=strict, timeout=timeout)


def program_entry(out):
    """A function for ranks, which makes `out`'s modules importable in place of any other program's.

    What can be is done here, before the fork: a rank pays for each page that it touches.
    """
    compiled = bytecode.compile_folder(out)
    packages = ("blocks", "evaluation", "runtime", "stages")
    stale = [name for name in sys.modules if name.partition(".")[0] in packages]

    def enter():
        sys.path.insert(0, str(out))
        sys.dont_write_bytecode = True  # a test may edit a file within the second of its last run
        bytecode.import_from(compiled)
        # pytest's hook looks for asserts to rewrite, which makes each import a fifth slower.
        sys.meta_path[:] = [each for each in sys.meta_path if not hasattr(each, "mark_rewrite")]
        for name in stale:
            del sys.modules[name]

    return enter


def enter_program(out):
    """The same, called in the rank alone."""
    program_entry(out)()


def torchrun(out, *argv, ranks=None, env=None, timeout=TIMEOUT):
    """Launch `out/train.py` as a user would. Returns the `CompletedProcess`, failed or not.

    `env` adds to this process's environment.
    """
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={HOST}:0", f"--local-addr={HOST}"),
        f"--nproc-per-node={ranks or _world_size(out)}",
        *map(str, (Path(out) / "train.py", *argv)),
    ]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as launcher:
        try:
            stdout, stderr = launcher.communicate(timeout=timeout)
        except BaseException:
            launcher.terminate()  # it stops its workers, which a kill would leave running
            launcher.communicate()
            raise
    return subprocess.CompletedProcess(command, launcher.returncode, stdout, stderr)


def _world_size(out):
    return json.loads(Path(out, "manifest.json").read_text())["world_size"]


def _read(logs):
    return "".join(log.read_text(errors="replace") for log in logs if log.exists())


@functools.cache
def _warm_up():
    torch.set_num_threads(1)
    for name in LAZY_IMPORTS:
        importlib.import_module(name)


def _launch(logs, function, strict, timeout, start):
    context = multiprocessing.get_context(start)
    processes, pipes = [], []
    bindings = StrictBackend.find_bindings() if strict else None
    # The port is ours from before the ranks learn its number, so parallel tests cannot race for it.
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    try:
        for rank, log in enumerate(logs):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            environment = _environment(rank, len(logs), port)
            inherited = [listener, *pipes] if start == "fork" else []
            arguments = (function, bindings, environment, log, theirs, inherited)
            process = context.Process(target=_rank_main, args=arguments)
            process.start()
            processes.append(process)
            theirs.close()
        # Like torchrun's agent, this process serves the store. Its thread starts after the forks.
        store = dist.TCPStore(
            HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        try:
            return _supervise(processes, pipes, timeout)
        finally:
            _kill(processes)
            del store
    finally:
        _kill(processes)
        for resource in (listener, *pipes):
            resource.close()


def _kill(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def _environment(rank, world_size, port):
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": HOST,
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": "test",
    }


def _rank_main(function, bindings, environment, log, pipe, inherited):
    gc.freeze()  # a collection would copy every page that is shared with the parent
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, every message would otherwise preempt whichever rank runs.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for resource in inherited:
        resource.close()
    os.environ.update(environment)
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(DUMP_STACK)

    rank = int(environment["RANK"])
    try:
        if bindings is not None:
            function = functools.partial(StrictBackend(pipe, bindings).run, function)
        # Plain pickle: the pipe's own would send tensors as handles that die with this process.
        report = pickle.dumps(_Result(function()))
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        failure = (rank, status, traceback.format_exc())
        report = pickle.dumps(failure if status else _Result(None))
    except BaseException:  # noqa: BLE001 (whatever it is goes to the parent)
        report = pickle.dumps((rank, 1, traceback.format_exc()))
    sys.stdout.flush()
    pipe.send_bytes(report)
    pipe.poll(None)  # stay until killed: closed sockets would fail ranks that are still at work


def _supervise(processes, pipes, timeout):
    """Referee the ranks' operations until all have a result or the cause of a failure is known."""
    referee = Referee(len(pipes))
    results, failures = {}, []
    live = {pipe: rank for rank, pipe in enumerate(pipes)}
    deadline = time.monotonic() + timeout
    try:
        while not referee.at_rest and (ready := wait(live, deadline - time.monotonic())):
            for pipe in ready:
                rank = live[pipe]
                message = _receive(rank, pipe, processes[rank])
                if isinstance(message, Operation):
                    for released in referee.arrive(rank, message):
                        with contextlib.suppress(ConnectionError):  # killed: the next read says so
                            pipes[released].send(None)
                    continue
                referee.leave(live.pop(pipe))
                if isinstance(message, _Result):
                    results[rank] = message.value
                    continue
                failures.append(message)
                chose_to_exit = message.traceback.rstrip().endswith("SystemExit: 1")
                if message.status == 1 and not (message.is_echo or chose_to_exit):
                    raise message
                # Another rank may hold the cause, or be about to print the message for this status.
                deadline = min(deadline, time.monotonic() + GRACE)
    except Violation as violation:
        failures.append(RankFailure(None, 1, str(violation)))

    if failures:
        raise min(failures, key=lambda failure: failure.is_echo)
    if live and referee.at_rest:
        raise RankFailure(None, 1, f"deadlock: no operation can complete\n{referee}")
    if live:
        for rank in live.values():
            os.kill(processes[rank].pid, DUMP_STACK)
        time.sleep(0.5)
        raise RankFailure(None, 1, f"timed out after {timeout} s\n{referee}")
    return [results[rank] for rank in range(len(pipes))]


def _receive(rank, pipe, process):
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        return RankFailure(rank, process.exitcode, "the process ended without a result")
    return RankFailure(*message) if isinstance(message, tuple) else message
