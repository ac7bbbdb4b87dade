"""Turns writes into new values. A write through a view rebuilds its base; other views follow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import fx

from shardwright.compiler.trace.builder import Builder, aten
from shardwright.compiler.trace.shapes import named_arguments
from shardwright.ir.aten import kind_of


@dataclass(frozen=True)
class View:
    """How a tensor derives from the one whose memory it shares."""

    base: "Slot"
    operand: fx.Node
    """What stood for the base in `call`."""
    call: fx.Node | None = None
    """None for a plain `detach`."""
    index: int | None = None
    """Which of the call's results, if it has several."""
    detached: bool = False


@dataclass(eq=False)
class Slot:
    """The current value of one tensor."""

    node: fx.Node
    in_region: bool
    view: View | None = None
    base_node: fx.Node | None = None
    """The base's value when `node` was derived. If that has changed since, `node` is stale."""
    owner: str = ""
    """For memory that outlives the forward, what to call it in an error."""


def read(builder: Builder, slot: Slot) -> fx.Node:
    view = slot.view
    if view is None or (base := read(builder, view.base)) is slot.base_node:
        return slot.node
    node = base
    if call := view.call:
        arguments = fx.map_arg((call.args, call.kwargs), lambda x: base if x is view.operand else x)
        node = builder.add(call.target, *arguments, call.meta["type"])
    if view.index is not None:
        node = builder.item(node, view.index)
    if view.detached:
        node = builder.detach(node)
    if slot.in_region == builder.in_region:  # A region's nodes must not leak out of it.
        slot.node, slot.base_node = node, base
    return node


def write(builder: Builder, slot: Slot, node: fx.Node, *, tracked: bool) -> None:
    """`tracked` says whether autograd would see the write."""
    if slot.owner:
        refuse_state(builder, slot.owner)
    if builder.in_region and not slot.in_region:
        refuse_state(builder, "a tensor that is not an input of this autograd.Function")
    if view := slot.view:
        base = read(builder, view.base)
        updated = _write_back(builder, view, base, node) if view.call else node
        if view.detached:
            updated = builder.detach(updated)
        write(builder, view.base, updated, tracked=tracked and not view.detached)
        slot.base_node = updated
    if slot.node.meta["gradient"] and not tracked:
        builder.refuse(
            "a tensor that carries a gradient is changed behind autograd's back",
            note="the write goes through `detach()` or `.data`, or runs under `no_grad`",
            help="write to a `.clone()`; for a straight-through gradient, use "
            "`x + (changed - x).detach()`",
        )
    slot.node = node


def may_reset(old: fx.Node | None, new: fx.Node | None) -> bool:
    """Whether a buffer may be overwritten, as rotary tables are for long sequences.

    A constant that is stored before the first read leaves no trace of the step before.
    """
    if new is not None and new.meta["varies"]:
        return False
    return old is None or old.op != "get_attr" or not (old.users or old.meta.get("read"))


def refuse_state(builder: Builder, owner: str) -> NoReturn:
    builder.refuse(
        f"the forward changes {owner}",
        note="only the optimizer may change what lasts from one step to the next",
        help="compute a new tensor instead; turn off caches and running statistics",
    )


def same_elements(first: Slot, second: Slot) -> bool:
    """Whether two tensors are the same view, as both sides of `x[0] += 1` are in the end."""
    if first is second:
        return True
    a, b = first.view, second.view
    if not (a and b and a.call and b.call) or a.detached or b.detached:
        return False
    return (
        a.call.target in (aten.slice.Tensor, aten.select.int)
        and (a.call.target, a.call.args[1:]) == (b.call.target, b.call.args[1:])
        and same_elements(a.base, b.base)
    )


def _write_back(builder: Builder, view: View, base: fx.Node, part: fx.Node) -> fx.Node:
    """The base, with the elements that `view` selects replaced by `part`."""
    assert view.call is not None
    kind, type = kind_of(view.call.target), base.meta["type"]
    if scatter := _SCATTERS.get(kind):
        given = named_arguments(view.call.target, view.call.args, view.call.kwargs)
        overload, *where = scatter(given, view, type.shape)
        return builder.add(overload, (base, part, *where), {}, type)
    if kind in _PERMUTATIONS:
        order = _inverse_order(view.call, len(type.shape))
        return builder.add(aten.permute.default, (part, order), {}, type)
    held = part.meta["type"]
    if kind in _RESHAPES and (held.numel, held.dtype) == (type.numel, type.dtype):
        return builder.resize(aten.reshape.default, part, type.shape)
    builder.refuse(
        f"a write through the result of `{kind}` cannot be traced",
        help="write to a `.clone()` of it",
    )


def _inverse_order(call: Any, ndim: int) -> list[int]:
    """Follow the dimensions through the call, by giving each a size of its own."""
    sizes = list(range(2, ndim + 2))
    moved = call.target(torch.empty(sizes, device="meta"), *call.args[1:], **call.kwargs)
    return [moved.shape.index(size) for size in sizes]


def _narrowed(given: dict[str, Any], view: View, shape: tuple[int, ...]) -> tuple[Any, ...]:
    start = given["start"] + (shape[given["dim"]] if given["start"] < 0 else 0)
    return aten.slice_scatter.default, given["dim"], start, start + given["length"]


def _piece(given: dict[str, Any], view: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    sizes = [type.shape[given["dim"]] for type in view.call.meta["type"]]
    start = sum(sizes[: view.index])
    return aten.slice_scatter.default, given["dim"], start, start + sizes[view.index]


def _same_arguments(overload: Any) -> Callable[..., tuple[Any, ...]]:
    return lambda given, view, shape: (overload, *list(given.values())[1:])


_SCATTERS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "slice": _same_arguments(aten.slice_scatter.default),
    "select": _same_arguments(aten.select_scatter.default),
    "diagonal": _same_arguments(aten.diagonal_scatter.default),
    "unbind": lambda given, view, shape: (aten.select_scatter.default, given["dim"], view.index),
    "narrow": _narrowed,
    **dict.fromkeys(["split", "split_with_sizes", "chunk", "tensor_split"], _piece),
}
_PERMUTATIONS = {
    "permute", "transpose", "t", "numpy_T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims",
}  # fmt: skip
_RESHAPES = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel",
    "squeeze", "unsqueeze", "alias", "expand", "expand_as", "broadcast_to",
}  # fmt: skip
