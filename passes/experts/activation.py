"""The activation of an `experts` operator, in the one form that fits any rows and any split."""

from dataclasses import replace
from functools import partial

from shardwright.ir.builder import prune, rewrite
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Op, Region, Value
from shardwright.passes.canonicalize.idioms import recognize
from shardwright.passes.canonicalize.spellings import simplify
from shardwright.passes.errors import source_of
from shardwright.passes.tensor.rules import is_pointwise


def elementwise(op: Op) -> Op:
    """From a region that takes the whole first product to one that takes its two halves."""
    body = op.regions[0]
    for rule in (simplify, partial(recognize, trainable=())):
        body = prune(rewrite(body, rule))
    (wide,) = body.inputs
    readers, width = body.users()[wide], wide.shape[1]
    options = dict(op.kwargs)
    halves: list[Value] = []
    if [reader.args[1:] for reader in readers] == [((width // 2,) * 2, 1)]:
        halves = list(readers[0].results)
    elif len(readers) == 2 and all(reader.kind == "slice" for reader in readers):
        readers.sort(key=lambda reader: reader.args[2])
        ranges = [range(*reader.args[2:]) for reader in readers]
        if ranges == [range(0, width, 2), range(1, width, 2)]:
            options["interleaved"] = True
        if "interleaved" in options or ranges == [range(width // 2), range(width // 2, width)]:
            halves = [reader.result for reader in readers]
    if halves:
        halves[0].name, halves[1].name = halves[0].name or "gate", halves[1].name or "up"
        rest = tuple(inner for inner in body.ops if inner not in readers)
        body = Region(tuple(halves), rest, body.outputs)
    _check(body)
    return replace(op, kwargs=options, regions=(body,))


def _check(body: Region) -> None:
    for inner in body.ops:
        is_number = not any(value.ndim for value in (*inner.operands, *inner.results))
        if not (is_number or (is_pointwise(inner) and inner.kind != "expand")):
            raise UserError(
                f"the experts' activation is not elementwise: it uses `{inner.kind}`",
                at=source_of(inner),
                note="it may take the two halves of the features, or the even and the odd ones",
                help="use an activation such as silu",
            )
