"""The running program, as `check` sees it: ranks that pause together and answer requests."""

import json
import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from subprocess import Popen
from typing import Any

from shardwright.backends.runtime.checkpoint.settings import PERIODIC
from shardwright.backends.runtime.settings import flatten
from shardwright.compiler.check import messages
from shardwright.compiler.check.messages import Crash, Pause, Point, Refusal
from shardwright.compiler.check.plan import Plan
from shardwright.ir.diagnostics import Location, UserError

Launcher = Callable[[Path, int, Sequence[str], Path], Popen[bytes]]
"""Starts a script on some ranks with some flags, and sends what they print to a file."""

START_SECONDS = 300.0
_PROBE = Path(__file__).with_name("probe.py")
_LONGEST_FOLDER = 70
"""A socket's path may have about 100 bytes."""
_LONGEST_WAIT = 2e6
"""`poll` counts milliseconds in 32 bits."""
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_POINTS: dict[Point, str] = {
    "start": "its start",
    "batch": "the start of a step",
    "gradients": "the optimizer's step",
    "update": "the end of a step",
    "end": "its end",
}

_ONLOOKER = re.compile(r"/runtime/(faults|monitor)/\w+\.py$")
"""The watchdog's threads and the clocks around collectives, which are in every stack."""
_ONLY_TRAINING: dict[str, object] = {
    # The run starts at step 1, takes each step once, and leaves no trace.
    **dict.fromkeys(f"checkpoint.{key}" for key in (*PERIODIC, "load", "init_from")),
    "checkpoint.keep_best": False,
    "train.on_nonfinite": "skip",
    "faults.on_spike": "warn",
    "eval.every": None,
    "monitor.wandb": None,
    "monitor.tensorboard": False,
    "monitor.profile_steps": [],
    # `check` sends the signals, and judges hangs and replicas itself.
    "faults.stop_signals": [],
    "faults.hang_minutes": None,
    "monitor.drift_every": None,
}


class Fault(UserError):
    """The program is wrong, rather than the command. It reads alike, but the status is 1."""


@contextmanager
def start_job(plan: Plan, device: str, launcher: Launcher) -> Iterator["Job"]:
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER else "/tmp"
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(scratch / messages.SOCKET))
        listener.listen(plan.ranks)
        flags = [scratch, plan.out.resolve(), "--device", device, "--run-dir", scratch / "run"]
        flags += _overrides(plan)
        process = launcher(_PROBE, plan.ranks, [str(flag) for flag in flags], scratch / "log")
        job = Job(plan, scratch, listener, process)
        stack.callback(job.close)
        yield job


def _overrides(plan: Plan) -> list[str]:
    """A program from an earlier release lacks some of the keys."""
    known = flatten(plan.settings)
    return [f"{key}={json.dumps(value)}" for key, value in _ONLY_TRAINING.items() if key in known]


class Job:
    def __init__(
        self, plan: Plan, scratch: Path, listener: socket.socket, process: Popen[bytes]
    ) -> None:
        self._plan, self._scratch, self._listener, self._process = plan, scratch, listener, process
        self._connections: dict[int, Connection] = {}
        self._pids: dict[int, int] = {}

    def connect(self) -> None:
        """Wait until every rank has paused, just before the program's first line."""
        deadline = time.monotonic() + START_SECONDS
        while len(self._connections) < self._plan.ranks:
            if wait([self._listener], 0.2):
                connection = Connection(self._listener.accept()[0].detach())
                with suppress(EOFError):
                    rank, self._pids[rank] = messages.receive(connection).content
                    self._connections[rank] = connection
            elif self._process.poll() is not None or time.monotonic() > deadline:
                raise Fault("the program's ranks did not start", note=self._last_words())

    def run_to(self, point: Point, seconds: float, orders: object = None) -> list[Any]:
        """Let the ranks go on to their next pause, and return what each has to say there."""
        self._send("go", orders)
        contents: dict[int, Any] = {}
        running = {connection: rank for rank, connection in self._connections.items()}
        deadline = time.monotonic() + seconds
        while running:
            ready = wait(list(running), min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT))
            if not ready:
                raise self._hang(sorted(running.values()), point, seconds)
            ranks = [running.pop(each) for each in list(running) if each in ready]
            # A rank that died comes first: the others' errors may only follow from that.
            for rank, message in [(rank, self._receive(rank)) for rank in ranks]:
                contents[rank] = self._expect(point, rank, message)
        return [contents[rank] for rank in sorted(contents)]

    def ask(self, request: str, argument: object) -> list[Any]:
        """Each rank's `weights` or `grads` of a tensor, `records` of a micro-batch, or `stale`
        buckets."""
        self._send(request, argument)
        answers = [self._receive(rank) for rank in range(self._plan.ranks)]
        for rank, answer in enumerate(answers):
            if isinstance(answer, Crash):
                raise self._crash(rank, answer)
        return answers

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._listener.close()
        self._process.terminate()
        self._process.wait()

    def _send(self, request: str, argument: object) -> None:
        for connection in self._connections.values():
            with suppress(OSError):  # The next read says that the rank has gone.
                messages.send(connection, (request, argument))

    def _receive(self, rank: int) -> Any:
        try:
            return messages.receive(self._connections[rank])
        except (EOFError, OSError):
            places = self._plan.places(self._stack(rank))
            deadline = time.monotonic() + 5  # The launcher is about to say how it ended.
            while self._process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            message = f"the program crashed: rank {rank} ended without an exception"
            raise Fault(message, at=places, note=self._last_words()) from None

    def _expect(self, point: Point, rank: int, message: Pause | Crash | Refusal) -> Any:
        if isinstance(message, Refusal):
            at = Location(message.at) if message.at else None
            raise UserError(message.message, at=at, note=message.note, help=message.help)
        if isinstance(message, Crash):
            raise self._crash(rank, message)
        if message.point != point:
            raise Fault(
                f"rank {rank} reached {_POINTS[message.point]} before {_POINTS[point]}",
                at=Location(str(self._plan.stage_file(self._plan.coordinates(rank)["pp"]))),
                help="each step must call `optimizer.step` once",
            )
        return message.content

    def _crash(self, rank: int, crash: Crash) -> Fault:
        at = self._plan.places(crash.frames)
        return Fault(f"the program crashed on rank {rank}", at=at, note=crash.cause)

    def _hang(self, ranks: list[int], point: Point, seconds: float) -> Fault:
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(self._pids[rank], signal.SIGUSR1)
        time.sleep(1)
        stuck = {rank: self._plan.places(self._stack(rank)) for rank in ranks}
        notes = [f"rank {rank} is at {place}" for rank in ranks for place in stuck[rank][:1]]
        if arrived := sorted(set(self._pids) - set(ranks)):
            notes.append(f"ranks that got there: {', '.join(map(str, arrived))}")
        return Fault(
            f"the program hangs: it did not reach {_POINTS[point]} in {seconds:.0f} seconds",
            at=list(dict.fromkeys(place for places in stuck.values() for place in places)),
            note="\n".join(notes),
            help="if it is only slow, raise --timeout",
        )

    def _stack(self, rank: int) -> list[tuple[str, int]]:
        dump = (self._scratch / messages.stack_file(rank)).read_text(errors="replace")
        frames = _FRAME.findall(dump)
        return [(file, int(line)) for file, line in frames if not _ONLOOKER.search(file)]

    def _last_words(self) -> str:
        log = (self._scratch / "log").read_text(errors="replace")
        return "\n".join(log.strip().splitlines()[-8:])
