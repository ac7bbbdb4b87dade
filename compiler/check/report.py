"""What `check` prints: the largest errors, and the place where the two sides first part."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardwright.backends.pytorch.ranges import describe_calls
from shardwright.backends.runtime.errors import counted
from shardwright.compiler.check.job import Fault
from shardwright.compiler.check.measure import TOLERANCES, Measurement
from shardwright.compiler.check.plan import Plan
from shardwright.compiler.output import check_output
from shardwright.ir import operators
from shardwright.ir.autocast import HALF
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Op, Phase
from shardwright.ir.joined import joined_in, label
from shardwright.passes.errors import source_of

_KINDS = list(TOLERANCES)


class _Use(NamedTuple):
    """An operator that reads a parameter."""

    call: int
    position: int
    key: str
    op: Op


class Report:
    def __init__(self, plan: Plan) -> None:
        self.measurements: list[Measurement] = []
        self.first: Measurement | None = None
        """The first that disagrees."""
        self.fault: Fault | None = None
        """Why the check failed; None if the program and the plain model agree."""
        self._plan = plan
        self._names = [call.name for call in plan.graph.calls]
        self._other_calls: dict[int, Phase] = {}

    def heading(self, steps: int, device: str) -> str:
        plan = self._plan
        where = f"{counted(plan.ranks, 'rank')} ({device})"
        lines = [f"Checking {counted(steps, 'step')} of {plan.out} on {where}."]
        if plan.dtype in HALF:
            precision = plan.settings["train"]["precision"]
            lines.append(
                f"The limits are measured from the plain model's own error in {precision}."
            )
        if plan.has_dropout:
            lines.append("Dropout is switched off on both sides, since their masks would differ.")
        return "\n".join(lines)

    def add(self, found: Sequence[Measurement]) -> None:
        """Raises a `Fault` for the first that disagrees."""
        found = sorted(found, key=self._order)
        self.measurements += found
        self.first = next((each for each in found if not each.agrees), None)
        if self.first:
            raise self._explain(self.first, found)

    def note_other_calls(self, stage: int, phase: Phase) -> None:
        self._other_calls.setdefault(stage, phase)

    def unequal_start(self, name: str, rank: int | None) -> Fault:
        return Fault(
            f"the ranks start with different values of `{name}`",
            at=self._places_of(name, in_blocks=False),
            note=f"rank {rank}'s copy differs from the first",
            help=f"see {self._plan.out / 'runtime' / 'initial.py'} and model.py beside it",
        )

    def stale_weights(self, bucket: str, rank: int, step: int) -> Fault:
        return Fault(
            f"after step {step}, `{bucket}` computes with other weights than its masters",
            at=Location(str(self._plan.out / "runtime" / "optimizer.py")),
            note=f"rank {rank}'s copy is not the master weights, rounded",
            help="see where the update copies them back",
        )

    def __str__(self) -> str:
        rows = [("compared", "error", "limit", "at")]
        for kind in _KINDS:
            found = [m for m in self.measurements if m.key.kind == kind]
            if found := [m for m in found if not (m.is_zero and m.agrees)]:
                worst = max(found, key=lambda m: (m is self.first, m.share_of_limit))
                place = ", ".join(filter(None, [self._subject(worst), f"step {worst.step}"]))
                place += "" if worst.agrees else "  <- too large"
                rows.append((kind, f"{worst.error:.1e}", f"{worst.limit:.1e}", place))
        table = [f"{kind:<16}{error:<9}{limit:<9}{at}" for kind, error, limit, at in rows]
        sections = ["\n".join(table) if self.measurements else "", "\n".join(self._remarks())]
        sections.append("" if self.fault else "The program agrees with the plain model.")
        return "\n\n".join(filter(None, sections))

    def _remarks(self) -> Iterator[str]:
        excused = [m for m in self.measurements if m.agrees and m.distance > m.tolerated]
        if zeros := list(dict.fromkeys(m.key.subject for m in excused if m.is_zero)):
            more = f" and {len(zeros) - 1} more" if zeros[1:] else ""
            yield f"The true gradient of `{zeros[0]}`{more} is zero; both sides hold only rounding."
        widened = [m for m in excused if not m.is_zero]
        if widened and self._plan.dtype not in HALF:
            worst = max(widened, key=lambda m: m.error)
            yield (
                f"{counted(len(widened), 'value')} exceeded the standard limit by no more than the "
                f"plain model's own rounding;\nthe furthest, by {worst.error:.1e}, is "
                f"{self._title(worst)}."
            )
        if self.measurements:
            seen = {m.key.subject for m in self.measurements if m.key.kind == "output"}
            if unseen := [n for i, n in enumerate(self._names[:-1]) if i not in seen]:
                yield f"Compared only through the loss and the gradients: {describe_calls(unseen)}."

    def _order(self, measurement: Measurement) -> tuple[float, ...]:
        """Outputs from the first call on; gradients from the last call back."""
        kind, subject = measurement.key[:2]
        within: tuple[float, ...] = (math.inf,)
        if isinstance(subject, int):
            within = (-subject if kind == "input gradient" else subject,)
        elif subject in self._uses:
            # The first use is the last to add to the gradient.
            within = -self._uses[subject][0].call, -self._uses[subject][0].position
        return _KINDS.index(kind), *within

    def _subject(self, measurement: Measurement) -> str:
        subject = measurement.key.subject
        return self._names[subject] if isinstance(subject, int) else subject or ""

    def _title(self, measurement: Measurement) -> str:
        kind, subject = measurement.key.kind, self._subject(measurement)
        return f"the {kind} of `{subject}`" if subject and kind != "loss" else f"the {kind}"

    def _explain(self, first: Measurement, found: Sequence[Measurement]) -> Fault:
        kind, subject = first.key[:2]
        notes = list(self._numbers(first))
        runtime = self._plan.out / "runtime"
        if isinstance(subject, int):
            places, help = self._explain_call(first, subject, found, notes)
        elif isinstance(subject, str):
            places = self._places_of(subject, in_blocks=kind == "gradient")
            alike = [m for m in found if m.key.kind == kind]
            notes.append(f"{sum(not m.agrees for m in alike)} of {len(alike)} {kind}s differ")
            help = f"the gradients agree, so see {runtime / 'optimizer.py'}"
            if kind == "direction":
                help = f"the gradients agree, so see Muon's momentum in {runtime / 'muon.py'}"
            if kind == "gradient":
                help = "see where it is computed, and its sums over ranks in stages/ and runtime/"
        elif kind == "loss":
            stage = self._plan.stage_file(self._plan.stage_of(len(self._names) - 1))
            places = [Location(str(stage))]
            help = f"see how the step sums and scales its loss, here and in {runtime}"
        else:
            places = [Location(str(runtime / "optimizer.py"))]
            help = "each gradient is within its limit, so see how their norm is taken"
        for stage_index, phase in self._other_calls.items():
            file = self._plan.stage_file(stage_index)
            notes.append(f"{file} does not call the {phase} functions that were compiled")
        try:
            check_output(self._plan.out, force=False)
        except UserError as error:
            if (edits := " ".join((error.note or "").split())).startswith("you edited"):
                notes.append(edits)
        message = f"{self._title(first)} parts from the plain model's in step {first.step}"
        return Fault(message, at=places, note="\n".join(filter(None, notes)), help=help)

    def _numbers(self, first: Measurement) -> Iterator[str]:
        if math.isinf(first.distance):
            yield "the program's is not finite"
        elif first.is_zero or not first.size:
            yield f"it should be zero, but is off by {first.distance:.1e}"
        else:
            yield f"it is off by {first.error:.1e}, and rounding explains at most {first.limit:.1e}"
        if first.outlier is not None:
            yield f"ranks that should hold the same values do not: rank {first.outlier} differs"
        elif first.factor is not None:
            yield f"the program's is {first.factor:.6g} times the plain model's"

    def _explain_call(
        self, first: Measurement, call: int, found: Sequence[Measurement], notes: list[str]
    ) -> tuple[list[Location], str]:
        plan, is_forward = self._plan, first.key.kind != "input gradient"
        phase: Phase = "forward" if is_forward else "backward"
        kind, direction = ("output", -1) if is_forward else ("input gradient", 1)
        compared = {m.key.subject for m in found if m.key.kind == kind}
        suspects = [call]
        while 0 <= (neighbour := suspects[-1] + direction) < len(self._names):
            if neighbour in compared:
                notes.append(f"the {kind} of `{self._names[neighbour]}` still agrees")
                break
            suspects.append(neighbour)
        if len(suspects) > 1:
            calls = describe_calls([self._names[index] for index in sorted(suspects)])
            notes.append(f"the fault is in one of {calls}; nothing between them was compared")

        body = plan.folded.block_of(plan.folded.calls[call]).forward
        ops = [op for op in body.ops if op.origin.file and op.kind not in operators.LEAVES]
        for name in dict.fromkeys(op.kind.replace(".", "::") for op in ops if "." in op.kind):
            notes.append(
                f"it calls your `{name}`: is its rule true, and {plan.out}/imports current?"
            )
        source = [source_of(op) for op in (ops[-1:] if is_forward else ops[:1])]
        # Within a backward, the parameters' gradients show how far it was still right.
        own = [
            m
            for m in found
            if m.key.kind == "gradient"
            and {use.call for use in self._uses.get(str(m.key.subject), ())} == {call}
        ]
        wrong = next((m for m in own if not m.agrees), None)
        if wrong and not is_forward:
            source = [source_of(self._uses[str(wrong.key.subject)][0].op)]
            notes.append(f"going backward, the first wrong gradient is of `{wrong.key.subject}`")
            if position := own.index(wrong):
                notes.append(f"the last right one is of `{own[position - 1].key.subject}`")
        function = plan.function(call, phase)
        places = [place for place in (*source, plan.find(function)) if place]
        stage = plan.stage_file(plan.stage_of(call))
        return places, f"see `{function}`, and what {stage} passes to it"

    def _places_of(self, name: str, *, in_blocks: bool) -> list[Location]:
        """The model's lines that use a parameter, and the emitted ones that add to its gradient."""
        uses = self._uses.get(name, [])
        places = [source_of(use.op) for use in uses]
        for use in uses if in_blocks else ():
            phases = list(self._plan.graph.block_of(self._plan.graph.calls[use.call]).phases)
            functions = [self._plan.function(use.call, phase) for phase in phases[1:]]
            block = self._plan.graph.block_of(self._plan.graph.calls[use.call])
            key = next((label(keys) for keys in joined_in(block) if use.key in keys), use.key)
            lines = (self._plan.find(function, key) for function in functions)
            places.append(next(filter(None, lines), None) or self._plan.find(functions[-1]))
        return [place for place in dict.fromkeys(places) if place]

    @cached_property
    def _uses(self) -> dict[str, list[_Use]]:
        uses: dict[str, list[_Use]] = {}
        for index, call in enumerate(self._plan.folded.calls):
            ops = self._plan.folded.block_of(call).forward.ops
            keys = {op.result: op.args[0] for op in ops if op.kind == "weight"}
            for position, op in enumerate(ops):
                for key in (keys[value] for value in op.operands if value in keys):
                    uses.setdefault(call.weights[key], []).append(_Use(index, position, key, op))
        return uses
