"""`check --dry`: each stage's emitted step runs on meta tensors, against the Program's traffic."""

import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any

from shardwright.backends.runtime.errors import counted
from shardwright.compiler.check.job import Fault
from shardwright.compiler.check.plan import Plan, read_folder
from shardwright.compiler.check.stand_ins import META, Network, program_on_meta, remember_calls
from shardwright.compiler.check.traffic import Event, Traffic
from shardwright.compiler.plan_text import describe_moment
from shardwright.compiler.task import task_of
from shardwright.ir.program import Program


class _Departure(Exception):
    """The emitted code has left the Program."""


class _Referee:
    """Holds each recorded event against the next one that the Program has."""

    def __init__(self, program: Program, traffic: Traffic) -> None:
        self._graph, self._expected = program.graph, iter(traffic)
        self.counts: Counter[str] = Counter()

    def record(self, event: Event | None) -> None:
        """None is the end of the step."""
        instruction, expected = next(self._expected, (None, None))
        if event and expected and expected.admits(event):
            self.counts[event.kind] += 1
        elif event or expected:
            at = f", in {describe_moment(self._graph, instruction)}" if instruction else ""
            raise _Departure(
                f"the code has: {event or 'the end of the step'}\n"
                f"the Program has: {expected or 'the end of the step'}{at}\n"
                f"they agree on {counted(self.counts.total(), 'event')} before that"
            )


def dry_run(out: Path, say: Callable[[str], None] = lambda line: None) -> Fault | None:
    """Why the program fails, or None if every stage communicates as the Program says."""
    plan = read_folder(out)
    stages, network = len(plan.program.stages), Network(tuple(range(plan.ranks)))
    say(f"Walking {counted(stages, 'stage')} of {out} on meta tensors.")
    index = 0
    try:
        with program_on_meta(out), network.installed():
            remember_calls(import_module("blocks"), network)
            for index in range(stages):
                counts = _walk(plan, index, network)
                listed = (f"{n:,} {kind}" for kind, n in sorted(counts.items()) if " " not in kind)
                say(f"stage {index}: {', '.join(listed) or 'no communication'}")
    except Exception as error:  # noqa: BLE001 (edited code can raise anything)
        return _fault(plan, index, error)
    return None


def _walk(plan: Plan, index: int, network: Network) -> Counter[str]:
    def follow(program: Program, stage: Any) -> Counter[str]:
        referee = _Referee(program, Traffic(program, index, plan.layout["mesh"]))
        network.record = referee.record
        stage.step(batch)
        referee.record(None)
        return referee.counts

    network.rank = Traffic(plan.program, index, plan.layout["mesh"]).rank
    mesh = import_module("runtime.mesh").Mesh(plan.layout, META)
    model = import_module("runtime.model").Model(mesh, plan.layout)
    optimizer = import_module("runtime.optimizer").Optimizer(mesh, model, plan.settings)
    blank = task_of(plan.settings).blank(
        plan.program.micro_batches, plan.settings["train"]["micro_batch"]
    )
    batch = import_module("runtime.data").Batch(mesh, blank, seed=0, step=1)
    stage = import_module("stages").STAGES[index](mesh, model, optimizer)
    with closing(model):
        counts = follow(plan.program, stage)
        if evaluation := plan.program.evaluation:
            follow(evaluation, import_module("evaluation").STAGES[index](mesh, model, stage))
    return counts


def _fault(plan: Plan, index: int, error: Exception) -> Fault:
    frames = [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno or 0))
    places = plan.places(reversed(frames))[:1]
    help = f"see {plan.stage_file(index)}, or compile again with --force to undo edits"
    if isinstance(error, _Departure):
        message = f"stage {index} does not communicate as its Program says"
        return Fault(message, at=places, note=str(error), help=help)
    note = f"{type(error).__name__}: {error}"
    return Fault(f"stage {index} fails on meta tensors", at=places, note=note, help=help)
