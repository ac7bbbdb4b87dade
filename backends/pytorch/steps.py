"""A stage's `step`: its schedule, as loops over micro-batches."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from shardwright.backends.pytorch.ranges import Loop, Statement, plus, range_text, roll
from shardwright.backends.pytorch.routines import Routines, add_aliases
from shardwright.backends.pytorch.source import Lines, literal
from shardwright.ir.graph import Phase
from shardwright.ir.program import (
    BucketOp,
    Instruction,
    Program,
    Run,
    StartExchange,
    SumCopies,
    SumTied,
    Sweep,
    Update,
    WaitExchange,
    message_types,
)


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

    def link(self, peer: int) -> str:
        return {-1: "upstream", 1: "downstream"}.get(peer - self.index, f"stage_{peer}")

    def method(self, out: Lines) -> None:
        body = Lines()
        routines = Routines(self.program, self.stage)
        for is_sweep, group in groupby(self.stage.step, lambda item: isinstance(item, Sweep)):
            if is_sweep:
                for sweep in (item for item in group if isinstance(item, Sweep)):
                    routines.sweep(body, sweep, None)
            else:
                _write(body, roll([self._statement(item, routines) for item in group]))

        phases: tuple[Phase, ...] = ("forward", "backward")
        cuts = sorted({cut for chunk in self.stage.chunks for cut in (chunk - 1, chunk)})
        mailboxes = [self._mailbox(p, cut) for p in phases for cut in cuts if self._crosses(p, cut)]
        with out.suite("def step(self, batch)"):
            out.docstring("Train on one batch, and return its loss and gradient norm.")
            add_aliases(out, body)
            for mailbox in mailboxes:
                out.add(f"{mailbox} = {{}}")
                if mailbox == mailboxes[0]:
                    out.remark("by micro-batch, from when they are made until they are used")
            if self.has_loss:
                out.add("loss = 0.0")
            out.extend(body)

    def _crosses(self, phase: Phase, cut: int) -> bool:
        return 0 <= cut < self.graph.chunks - 1 and bool(message_types(self.graph, phase, cut))

    def _mailbox(self, phase: Phase, cut: int) -> str:
        if len(self.stage.chunks) > 1:
            return f"{'activations' if phase == 'forward' else 'gradients'}_{cut}"
        side = "output" if cut in self.stage.chunks else "input"
        return f"{side}s" if phase == "forward" else f"{side}_grads"

    def _statement(self, instruction: Instruction, routines: Routines) -> Statement:
        match instruction:
            case Run():
                return self._run(instruction, routines.name(instruction.phase, instruction.chunk))
            case StartExchange():
                return self._exchange(instruction)
            case WaitExchange(peer):
                return Statement(f"self.{self.link(peer)}.wait()")
            case BucketOp():
                return Statement(routines.bucket_op(instruction))
            case SumCopies(axis):
                return Statement(f"self.model.sum_copies({literal(axis).text})")
            case SumTied(bucket):
                return Statement(f"self.model.sum_tied({routines.bucket(bucket)})")
            case Update():
                loss = "loss * batch.loss_scale" if self.has_loss else "None"
                return Statement(f"return self.optimizer.step({loss})")
        raise TypeError(f"cannot emit {instruction}")

    def _run(self, run: Run, method: str) -> Statement:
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
            arguments.append("batch.loss_scale")
        template = f"{assignment}self.{method}({', '.join(arguments)})"
        return Statement(template, (run.micro_batch,) * template.count("{}"))

    def _exchange(self, exchange: StartExchange) -> Statement:
        sent = [f"{self._mailbox(m.phase, m.cut)}.pop({{}})" for m in exchange.sends]
        arguments, assignment = [f"send={' + '.join(sent)}"] if sent else [], ""
        if exchange.receives:
            (message,) = exchange.receives
            mailbox = self._mailbox(message.phase, message.cut)
            arguments.append(f"receive={mailbox.upper()}")
            assignment = f"{mailbox}[{{}}] = "
        template = f"{assignment}self.{self.link(exchange.peer)}.start({', '.join(arguments)})"
        return Statement(
            template, tuple(m.micro_batch for m in (*exchange.receives, *exchange.sends))
        )


def _numbers(items: Sequence[Statement | Loop]) -> Iterator[int]:
    for item in items:
        yield from item.numbers if isinstance(item, Statement) else _numbers(item.body)


def _write(out: Lines, items: Sequence[Statement | Loop], outer: str = "", origin: int = 0) -> None:
    """`outer` is the enclosing loop's variable, and `origin` its first value."""

    def number(value: int) -> str:
        return plus(outer, value - origin) if outer else str(value)

    for item in items:
        if isinstance(item, Statement):
            out.add(item.template.format(*map(number, item.numbers)))
            continue
        first = min(_numbers(item.body))
        stop = first + item.count * item.stride
        is_innermost = all(isinstance(inner, Statement) for inner in item.body)
        variable = "mb" if is_innermost else f"{outer}_group".lstrip("_")
        span = range_text(range(first, stop, item.stride))
        if outer:
            span = f"range({number(first)}, {number(stop)}{f', {item.stride}' * (item.stride > 1)})"
        with out.suite(f"for {variable} in {span}"):
            _write(out, item.body, variable, first)
