"""Dividing a traced model into its layers and what lies around them, by module path."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from shardwright.ir import paths
from shardwright.ir.graph import Op, Value


@dataclass
class Segment:
    layer: str | None
    """The layer's module path; None outside the layers."""
    ops: list[Op] = field(default_factory=list)


def find_segments(
    ops: Sequence[Op], parameters: Mapping[Value, str], cuts: Iterable[str]
) -> list[Segment]:
    """`parameters` are the values that are parameters; a segment also starts at each cut."""
    layers = _find_layers(ops, parameters)

    def layer_of(op: Op) -> str | None:
        return next((p for p in paths.prefixes(op.origin.module) if p in layers), None)

    runs = [Segment(layer, list(group)) for layer, group in groupby(ops, layer_of)]
    segments = _absorb_glue(_join_by_index(runs), parameters)
    for module in cuts:
        _cut_before(module, segments, parameters)
    return segments


def _matrices(ops: Iterable[Op], parameters: Mapping[Value, str]) -> set[Value]:
    return {v for op in ops for v in op.operands if v in parameters and v.ndim >= 2}


def _find_layers(ops: Sequence[Op], parameters: Mapping[Value, str]) -> set[str]:
    """The numbered modules that hold enough matrices to be split among ranks by themselves."""
    held: dict[str, set[Value]] = defaultdict(set)
    for op in ops:
        for prefix in paths.prefixes(op.origin.module):
            if prefix[-1].isdigit():
                held[prefix] |= _matrices([op], parameters)
    layers = {path for path, matrices in held.items() if len(matrices) >= 2}
    if not layers:
        return {
            path for path, matrices in held.items() if matrices and _index(path) == paths.leaf(path)
        }

    # A numbered module with no siblings that holds whole layers only wraps them.
    families: dict[str, list[str]] = defaultdict(list)
    for path in layers:
        families[path.rstrip("0123456789")].append(path)
    for (wrapper,) in (family for family in families.values() if len(family) == 1):
        if any(p.startswith(wrapper + ".") and len(held[p]) >= 4 for p in held):
            layers.remove(wrapper)
    return layers


def _index(path: str) -> str | None:
    """The first list index in a path."""
    found = re.search(r"(?:^|\.)(\d+)(?:\.|$)", path)
    return found[1] if found else None


def _join_by_index(runs: list[Segment]) -> list[Segment]:
    """Keep a layer together whose parts lie in parallel lists: `norms.3`, `attentions.3`, ..."""
    joined: list[Segment] = []
    for run in runs:
        if run.layer is None or paths.leaf(run.layer) != _index(run.layer):
            joined.append(run)
            continue
        index = paths.leaf(run.layer)
        gap = joined.pop().ops if joined and joined[-1].layer is None else []
        previous = joined[-1].layer if joined else None
        if previous and previous != run.layer and paths.leaf(previous) == index:
            joined[-1].ops += gap + run.ops
            continue
        start = next((i for i, op in enumerate(gap) if _index(op.origin.module) == index), len(gap))
        joined += [Segment(None, gap[:start]), Segment(run.layer, gap[start:] + run.ops)]
    return [segment for segment in joined if segment.ops]


def _absorb_glue(runs: list[Segment], parameters: Mapping[Value, str]) -> list[Segment]:
    """What a loop does between two layers, such as a residual sum, belongs to the first."""
    segments: list[Segment] = []
    for position, run in enumerate(runs):
        between_layers = run.layer is None and 0 < position < len(runs) - 1
        if between_layers and not _matrices(run.ops, parameters):
            segments[-1].ops += run.ops
        else:
            segments.append(run)
    return segments


def _cut_before(module: str, segments: list[Segment], parameters: Mapping[Value, str]) -> None:
    for position, segment in enumerate(segments):
        for index, op in enumerate(segment.ops):
            if not paths.is_within(op.origin.module, module):
                continue
            # Operators without weights that lead up to the module go with it.
            if any(v in parameters for earlier in segment.ops[:index] for v in earlier.operands):
                segments.insert(position + 1, Segment(segment.layer, segment.ops[index:]))
                del segment.ops[index:]
            return
