"""What the stages do in a step, and the same in the Trace Event Format that Perfetto opens."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from shardwright.ir.program import Instruction, Move, Run
from shardwright.ir.text import format_record

_LETTERS = {"forward": "F", "backward": "B", "weight_grad": "W"}

Track = dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Span:
    stage: int
    instruction: Instruction | Move
    start: float
    end: float
    """In seconds from the start of the step."""
    lane: str = ""
    """For a transfer that runs beside the stage's instructions."""
    calls: str = ""
    after: Run | None = None
    """The run whose result it takes."""


@dataclass(frozen=True)
class Timeline:
    spans: tuple[Span, ...]
    basis: str
    """Where the times come from, in words that go on the picture."""


def perfetto_trace(timeline: Timeline, stages: Collection[int] | None = None) -> dict[str, Any]:
    """A track for each stage and lane, with an arrow wherever a stage takes another's result."""
    spans = [span for span in timeline.spans if stages is None or span.stage in stages]
    events = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": timeline.basis}}]
    tracks: dict[tuple[int, str], Track] = {}
    # Perfetto takes thread 0 for the idle task.
    for number, (stage, lane) in enumerate(sorted({(s.stage, s.lane) for s in spans}), start=1):
        tracks[stage, lane] = track = {"pid": 1, "tid": number}
        name = f"stage {stage}: {lane}" if lane else f"stage {stage}"
        for what, args in (("name", {"name": name}), ("sort_index", {"sort_index": number})):
            events.append({"ph": "M", **track, "name": f"thread_{what}", "args": args})
    runs = {span.instruction: span for span in spans if isinstance(span.instruction, Run)}
    for number, span in enumerate(spans):
        events.append(_slice(span) | tracks[span.stage, span.lane])
        if span.after in runs and runs[span.after].stage != span.stage:
            events += _arrow(number, runs[span.after], span, tracks)
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"basis": timeline.basis}}


def _slice(span: Span) -> dict[str, Any]:
    item, start = span.instruction, _microseconds(span.start)
    event = {"ph": "X", "ts": start, "dur": _microseconds(span.end) - start}
    if isinstance(item, Run):
        name = f"{_LETTERS[item.phase]} {item.micro_batch}"
        args = {"micro_batch": item.micro_batch, "chunk": item.chunk, "calls": span.calls}
        return event | {"name": name, "cat": item.phase, "args": args}
    text = format_record(item)
    name = text.partition("(")[0].removeprefix("start_" if span.lane else "")
    return event | {"name": name, "cat": span.lane or "step", "args": {"instruction": text}}


def _arrow(
    number: int, source: Span, target: Span, tracks: dict[tuple[int, str], Track]
) -> Iterator[dict[str, Any]]:
    """Each end binds to the slice that encloses it."""
    for end, span in (({"ph": "s"}, source), ({"ph": "f", "bp": "e"}, target)):
        track, middle = tracks[span.stage, span.lane], _microseconds((span.start + span.end) / 2)
        yield {**end, **track, "name": "send", "cat": "pp", "id": number, "ts": middle}


def _microseconds(seconds: float) -> int:
    """Whole, so that no rounding makes one slice overlap the next."""
    return round(seconds * 1e6)
