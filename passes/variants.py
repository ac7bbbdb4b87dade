"""Specialising a block for each of its calls, with equal variants kept once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any, TypeVar

from shardwright.ir.graph import Block, Graph, Op, Region, Value, map_values

Key = TypeVar("Key", bound=Hashable)


def fingerprint(
    regions: Iterable[Region], arguments: Callable[[Op], Any] = lambda op: (op.args, op.kwargs)
) -> str:
    """Equal for regions that compute the same thing in the same modules, whatever the names."""
    numbers: dict[Value, list[int]] = {}

    def number(value: Value) -> list[int]:
        return numbers.setdefault(value, [len(numbers)])

    parts: list[Any] = []
    for region in regions:
        parts.append([(number(value), value.type) for value in region.inputs])
        for op in region.ops:
            results = [(number(value), value.type) for value in op.results]
            operands = map_values(arguments(op), number)
            parts.append((op.kind, op.origin.module, operands, results, fingerprint(op.regions)))
        parts.append([number(value) for value in region.outputs])
    return repr(parts)


def unique_name(name: str, taken: Iterable[str]) -> str:
    names = set(taken)
    candidates = (f"{name}_{number}" for number in count(2))
    return name if name not in names else next(c for c in candidates if c not in names)


def with_blocks(graph: Graph, blocks: Sequence[Block]) -> Graph:
    """Give each call its block. Different blocks that have one name get numbered."""
    distinct: dict[str, Block] = {}
    names: dict[Block, str] = {}
    for block in dict.fromkeys(blocks):
        key = fingerprint(block.phases.values())
        if key not in distinct:
            name = unique_name(block.name, (other.name for other in distinct.values()))
            distinct[key] = replace(block, name=name)
        names[block] = distinct[key].name
    calls = [replace(c, block=names[b]) for c, b in zip(graph.calls, blocks, strict=True)]
    return replace(graph, blocks={b.name: b for b in distinct.values()}, calls=tuple(calls))


def specialize(
    graph: Graph, keys: Iterable[Key], transform: Callable[[Block, Key], Block]
) -> Graph:
    """Transform each call's block by that call's key, once for each distinct pair."""
    variant = cache(transform)
    pairs = zip(graph.calls, keys, strict=True)
    return with_blocks(graph, [variant(graph.block_of(call), key) for call, key in pairs])
