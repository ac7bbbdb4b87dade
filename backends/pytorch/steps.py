"""A stage's `step`: its schedule, as loops over micro-batches."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise

from shardwright.backends.pytorch.joint import joined
from shardwright.backends.pytorch.ranges import Loop, Statement, plus, range_text, roll
from shardwright.backends.pytorch.routines import Routines, add_aliases, of_chunk
from shardwright.backends.pytorch.source import Lines, literal
from shardwright.ir.experts import stage_runs
from shardwright.ir.graph import Phase
from shardwright.ir.messages import parcels
from shardwright.ir.program import (
    BucketOp,
    Instruction,
    Program,
    ReturnLoss,
    Run,
    StartExchange,
    StopAtNan,
    SumCopies,
    SumReplicas,
    SumTied,
    Sweep,
    Update,
    WaitExchange,
    WatchGradients,
    message_types,
    scales_loss,
)
from shardwright.ir.transfers import likeness

_SECTIONS = (
    "Warm-up: forwards fill the pipeline.",
    "Steady state: forwards and backwards take turns.",
    "Cool-down: the remaining gradients.",
    "Finish what is in flight, and update the weights.",
)

_SCALED = "batch.loss_scale * self.optimizer.loss_scale.value"


class Step:
    def __init__(self, program: Program, index: int) -> None:
        self.program, self.graph, self.index = program, program.graph, index
        self.stage = program.stages[index]
        self.has_loss = self.graph.chunks - 1 in self.stage.chunks
        exchanges = [item for item in self.stage.step if isinstance(item, StartExchange)]
        self.peers = sorted({exchange.peer for exchange in exchanges})
        received = dict.fromkeys((m.phase, m.cut) for e in exchanges for m in e.receives)
        self.shapes = {
            self._mailbox(*key).upper(): [
                (t.shape, t.dtype) for t in message_types(self.graph, *key)
            ]
            for key in received
        }
        """For each kind of message that arrives, the name and value of its description."""
        self._templates: dict[Hashable, str] = {}
        alike = {likeness(exchange): exchange for exchange in exchanges}.values()
        self.split_links = {e.peer for e in alike if any(n > 1 for n in self._slices(e))}
        """The peers with which some tensor travels in slices."""

    def link(self, peer: int) -> str:
        """With several chunks, a link may close a ring or carry activations both ways."""
        stages = len(self.program.stages)
        is_next = peer > self.index if stages == 2 else peer == (self.index + 1) % stages
        names = ("upstream", "downstream") if len(self.stage.chunks) == 1 else ("left", "right")
        if not is_next and peer != (self.index - 1) % stages:
            return f"stage_{peer}"
        return names[is_next]

    def method(self, out: Lines) -> None:
        body = Lines()
        routines = Routines(self.program, self.stage)
        for is_sweep, group in groupby(self.stage.step, lambda item: isinstance(item, Sweep)):
            if is_sweep:
                for sweep in (item for item in group if isinstance(item, Sweep)):
                    routines.step_sweep(body, sweep)
                continue
            instructions = list(joined(self.stage, list(group)))
            rolled = roll(list(self._statements(instructions, routines)))
            has_sections = self.peers and self.graph.trains
            for label, items in _sections(rolled) if has_sections else [("", rolled)]:
                if label:
                    body.add("")
                    body.comment(label)
                _write(body, items)

        phases: tuple[Phase, ...] = ("forward", "backward")
        cuts = sorted({cut for chunk in self.stage.chunks for cut in (chunk - 1, chunk)})
        mailboxes = [self._mailbox(p, cut) for p in phases for cut in cuts if self._crosses(p, cut)]
        with out.suite("def step(self, batch)"):
            out.docstring(
                "Train on one batch, and return its loss and gradient norm."
                if self.graph.trains
                else "Run one batch forward. The last stage returns its targets' summed loss."
            )
            add_aliases(out, body)
            for mailbox in mailboxes:
                out.add(f"{mailbox} = {{}}")
                if mailbox == mailboxes[0]:
                    out.remark("by micro-batch, from when they are made until they are used")
            if self.has_loss:
                out.add("loss = 0.0")
                if self.graph.trains and scales_loss(self.graph):
                    out.add(f"d_loss = {_SCALED}")
            if stage_runs(self.graph, self.stage.chunks, "loss_scale"):
                scale = _SCALED if scales_loss(self.graph) else "batch.loss_scale"
                out.add(f"self.loss_scale = {scale}")
                out.remark("for the experts' balance loss")
            out.extend(body)

    def _crosses(self, phase: Phase, cut: int) -> bool:
        return 0 <= cut < self.graph.chunks - 1 and bool(message_types(self.graph, phase, cut))

    def _mailbox(self, phase: Phase, cut: int) -> str:
        side, chunk = ("output", cut) if cut in self.stage.chunks else ("input", cut + 1)
        return of_chunk(f"{side}s" if phase == "forward" else f"{side}_grads", self.stage, chunk)

    def _statements(self, items: Sequence[Instruction], routines: Routines) -> Iterator[Statement]:
        """A link's `start` waits for its last batch, and its `exchange` for the new one too."""
        for before, item, after in zip([None, *items], items, [*items[1:], None], strict=False):
            if isinstance(item, StartExchange):
                is_awaited = isinstance(after, WaitExchange) and after.peer == item.peer
                yield self._exchange(item, "exchange" if is_awaited else "start")
            elif isinstance(item, ReturnLoss) and not self.has_loss:
                continue
            elif not isinstance(item, WaitExchange) or not (
                _starts(before, item.peer) or _starts(after, item.peer)
            ):
                yield self._statement(item, routines)

    def _statement(self, instruction: Instruction, routines: Routines) -> Statement:
        match instruction:
            case Run():
                return self._run(instruction, routines)
            case WaitExchange(peer):
                return Statement(f"self.{self.link(peer)}.wait()")
            case BucketOp():
                return Statement(routines.move(instruction))
            case SumReplicas():
                return Statement("self.model.sum_replicas()")
            case SumCopies(axis):
                return Statement(f"self.model.sum_copies({literal(axis).text})")
            case SumTied(bucket):
                return Statement(f"self.model.sum_tied({routines.bucket(bucket)})")
            case StopAtNan():
                return Statement("self.nans.stop_at_first()")
            case WatchGradients():
                return Statement("self.watch.finish_step()")
            case ReturnLoss():
                return Statement("return loss")
            case Update():
                loss = "loss * batch.loss_scale" if self.has_loss else "None"
                return Statement(f"return self.optimizer.step({loss})")
        raise TypeError(f"cannot emit {instruction}")

    def _run(self, run: Run, routines: Routines) -> Statement:
        if (key := (run.phase, run.chunk)) not in self._templates:
            self._templates[key] = self._run_template(run, routines.name(*key))
        template = self._templates[key]
        return Statement(template, (run.micro_batch,) * template.count("{}"), run.phase)

    def _run_template(self, run: Run, method: str) -> str:
        phase, is_last = run.phase, run.chunk == self.graph.chunks - 1
        source, result = (
            (run.chunk - 1, run.chunk) if phase == "forward" else (run.chunk, run.chunk - 1)
        )
        arguments, assignment = ["batch[{}]"], ""
        if phase != "weight_grad":
            if self._crosses(phase, source):
                arguments.append(f"*{self._mailbox(phase, source)}.pop({{}})")
            if self._crosses(phase, result):
                assignment = f"{self._mailbox(phase, result)}[{{}}] = "
        if is_last and phase == "forward":
            assignment = "loss += "
        elif is_last and phase == "backward":
            arguments.append("d_loss" if scales_loss(self.graph) else "batch.loss_scale")
        return f"{assignment}self.{method}({', '.join(arguments)})"

    def _exchange(self, exchange: StartExchange, method: str) -> Statement:
        if (key := (likeness(exchange), method)) not in self._templates:
            self._templates[key] = self._exchange_template(exchange, method)
        numbers = tuple([m.micro_batch for m in exchange.receives + exchange.sends])
        return Statement(self._templates[key], numbers)

    def _exchange_template(self, exchange: StartExchange, method: str) -> str:
        sent = [f"{self._mailbox(m.phase, m.cut)}.pop({{}})" for m in exchange.sends]
        arguments, assignment = [f"send={' + '.join(sent)}"] if sent else [], ""
        if exchange.receives:
            (message,) = exchange.receives
            mailbox = self._mailbox(message.phase, message.cut)
            arguments.append(f"receive={mailbox.upper()}")
            assignment = f"{mailbox}[{{}}] = "
        whole = [place for place, slices in enumerate(self._slices(exchange)) if slices == 1]
        if whole and exchange.peer in self.split_links:
            arguments.append(f"whole={whole}")
        return f"{assignment}self.{self.link(exchange.peer)}.{method}({', '.join(arguments)})"

    def _slices(self, exchange: StartExchange) -> list[int]:
        messages = exchange.sends + exchange.receives
        return [parcel.slices for m in messages for parcel in parcels(self.program, m.phase, m.cut)]


def _starts(item: Instruction | None, peer: int) -> bool:
    return isinstance(item, StartExchange) and item.peer == peer


def _flattened(items: Sequence[Statement | Loop]) -> Iterator[Statement]:
    for item in items:
        yield from [item] if isinstance(item, Statement) else _flattened(item.body)


def _sections(items: Sequence[Statement | Loop]) -> list[tuple[str, Sequence[Statement | Loop]]]:
    """The parts of a pipeline's step, each with its comment. No loop is cut in two."""
    phases = [{s.phase for s in _flattened([item]) if s.phase} for item in items]
    runs = [place for place, found in enumerate(phases) if found]
    if not runs:
        return [("", items)]
    first_backward = min(place for place in runs if "backward" in phases[place])
    after_forwards = max(place for place in runs if "forward" in phases[place]) + 1

    def start(place: int) -> int:
        """A section begins with the transfers that lead up to its first run."""
        return max((run + 1 for run in runs if run < place), default=0)

    edges = [0, start(first_backward), after_forwards, runs[-1] + 1, len(items)]
    return [
        (label, items[a:b])
        for label, (a, b) in zip(_SECTIONS, pairwise(edges), strict=True)
        if a < b
    ]


def _write(out: Lines, items: Sequence[Statement | Loop], outer: str = "", origin: int = 0) -> None:
    """`outer` is the enclosing loop's variable, and `origin` its first value."""

    def number(value: int) -> str:
        return plus(outer, value - origin) if outer else str(value)

    for item in items:
        if isinstance(item, Statement):
            out.add(item.template.format(*map(number, item.numbers)))
            continue
        first = min(n for statement in _flattened(item.body) for n in statement.numbers)
        stop = first + item.count * item.stride
        is_innermost = all(isinstance(inner, Statement) for inner in item.body)
        variable = "mb" if is_innermost else f"{outer}_group".lstrip("_")
        span = range_text(range(first, stop, item.stride))
        if outer:
            span = f"range({number(first)}, {number(stop)}{f', {item.stride}' * (item.stride > 1)})"
        with out.suite(f"for {variable} in {span}"):
            _write(out, item.body, variable, first)
