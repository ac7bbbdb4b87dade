"""Where in the program a rank is, read from its stack and the comments in blocks.py."""

import linecache
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from ..model import Model
from ..monitor.labels import call_name

_MODEL_LINE = re.compile(r"\s*# (.+?:\d+(?:  .*)?)$")


class Place(NamedTuple):
    file: str
    line: int


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


def describe_stack(program: Path, frames: Sequence[FrameType], model: Model) -> list[str]:
    """The instruction that a thread is at, with the call and micro-batch that it is for."""
    lines = describe_places(program, [Place(f.f_code.co_filename, f.f_lineno) for f in frames])
    subjects: dict[str, object] = {}
    for frame in frames:
        values = frame.f_locals
        if _part(program, frame.f_code.co_filename) in ("blocks", "stages", "runtime"):
            if name := call_name(model, values.values()):
                subjects.setdefault("call", name)
            if isinstance(index := getattr(values.get("batch"), "index", values.get("mb")), int):
                subjects.setdefault("micro-batch", index)
    if subjects:
        lines.append("for          " + ", ".join(f"{k} {v}" for k, v in subjects.items()))
    return lines


def describe_places(program: Path, places: Iterable[Place]) -> list[str]:
    """`places` is a stack, innermost first."""
    innermost: dict[str | None, Place] = {}
    for place in places:
        innermost.setdefault(_part(program, place.file), place)
    labels = {"stages": "instruction", "blocks": "operator", "runtime": "runtime"}
    lines = [
        f"{label:<12} {_quote(program, innermost[part])}"
        for part, label in labels.items()
        if part in innermost
    ]
    if "blocks" in innermost and (origin := _model_line(innermost["blocks"])):
        lines.append(f"model line   {origin}")
    return lines


def describe_device(program: Path) -> list[str]:
    """Over NCCL the host runs ahead of the GPU, so its stack is past the hang.

    torch's flight recorder has the stack that issued each collective, and knows which have ended.
    """
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace", None)
    trace = pickle.loads(dump(includeStackTraces=True, onlyActive=True)) if dump else {}
    return describe_unfinished(program, trace.get("entries", ()))


def describe_unfinished(program: Path, entries: Iterable[Mapping[str, Any]]) -> list[str]:
    """The oldest of the flight recorder's entries that has not ended."""
    for entry in entries:
        if not entry["retired"] and entry["state"] != "completed":
            places = [Place(f["filename"], f["line"]) for f in entry.get("frames", ())]
            heading = f"the device has not finished {entry['profiling_name']}, issued at"
            return [heading, *(f"  {line}" for line in describe_places(program, places))]
    return ["torch's flight recorder shows no unfinished collective"]


def _part(program: Path, file: str) -> str | None:
    """`blocks`, `stages`, `runtime` and so on; None outside the program and in its clocks."""
    path = Path(file).resolve()
    if not path.is_relative_to(program) or path.name in ("waits.py", "wrapping.py"):
        return None
    first, *rest = path.relative_to(program).with_suffix("").parts
    if first == "evaluation":  # it has blocks and stages of its own
        return "blocks" if rest == ["blocks"] else "stages"
    return first


def _quote(program: Path, place: Place) -> str:
    file = Path(place.file).resolve().relative_to(program)
    return f"{file}:{place.line}  {linecache.getline(*place).strip()}"


def _model_line(place: Place) -> str | None:
    """The nearest comment above that quotes the model, within the same function."""
    for text in reversed(linecache.getlines(place.file)[: place.line]):
        if text.startswith("def "):
            break
        if quoted := _MODEL_LINE.match(text):
            return quoted[1]
    return None
