"""A step's runs in time, and the same in the Trace Event Format that Perfetto opens."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from shardwright.ir.program import Run

_LETTERS = {"forward": "F", "backward": "B", "weight_grad": "W"}


@dataclass(frozen=True, kw_only=True)
class Span:
    stage: int
    run: Run
    start: float
    end: float
    """In seconds from the start of the step."""
    calls: str
    after: Run | None = None
    """The run whose result it takes."""


@dataclass(frozen=True)
class Timeline:
    spans: tuple[Span, ...]
    basis: str
    """Where the times come from, in words that go on the picture."""


def perfetto_trace(timeline: Timeline, stages: Collection[int] | None = None) -> dict[str, Any]:
    """A track for each stage, with an arrow wherever one takes another's result."""
    spans = {span.run: span for span in timeline.spans if stages is None or span.stage in stages}
    events = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": timeline.basis}}]
    for stage in sorted({span.stage for span in spans.values()}):
        track = {"ph": "M", **_track(stage)}
        events.append({**track, "name": "thread_name", "args": {"name": f"stage {stage}"}})
        events.append({**track, "name": "thread_sort_index", "args": {"sort_index": stage}})
    for number, span in enumerate(spans.values()):
        events.append(_slice(span))
        if span.after in spans and spans[span.after].stage != span.stage:
            events += _arrow(number, spans[span.after], span)
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"basis": timeline.basis}}


def _slice(span: Span) -> dict[str, Any]:
    run, start = span.run, _microseconds(span.start)
    return {
        "ph": "X",
        **_track(span.stage),
        "name": f"{_LETTERS[run.phase]} {run.micro_batch}",
        "cat": run.phase,
        "ts": start,
        "dur": _microseconds(span.end) - start,
        "args": {"micro_batch": run.micro_batch, "chunk": run.chunk, "calls": span.calls},
    }


def _arrow(number: int, source: Span, target: Span) -> Iterator[dict[str, Any]]:
    """Each end binds to the slice that encloses it."""
    for end, span in (({"ph": "s"}, source), ({"ph": "f", "bp": "e"}, target)):
        middle = _microseconds((span.start + span.end) / 2)
        yield {**end, **_track(span.stage), "name": "send", "cat": "pp", "id": number, "ts": middle}


def _track(stage: int) -> dict[str, int]:
    return {"pid": 1, "tid": stage + 1}  # Perfetto takes thread 0 for the idle task.


def _microseconds(seconds: float) -> int:
    """Whole, so that no rounding makes one slice overlap the next."""
    return round(seconds * 1e6)
