"""Tracing a function of blocks.py into a graph of tensors that changes none of its inputs."""

from collections.abc import Callable, Collection, Sequence
from operator import getitem, itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from ..data import MicroBatch
from .outside import Site, describe
from .stand_ins import Held, Recorder, blanked, filled, tensors_in

_OUTSIDE = torch.ops.blocks.outside.default


def trace(
    function: Callable[..., Any], leaves: list[Any], structure: Any, held: Collection[str]
) -> tuple[Callable[..., Any], list[Site], Callable[[Sequence[Tensor]], Any]]:
    """The graph, its sites, and what packs its tensors as `function` returns them."""
    recorder, fixed = Recorder(), blanked(leaves)
    returned = SimpleNamespace()

    def flat(*tensors: Tensor) -> list[Tensor]:
        arguments = structure.unflatten(filled(fixed, tensors))
        arguments |= {name: Held(recorder, itemgetter(name)) for name in held}
        if "batch" in arguments:
            arguments["batch"] = MicroBatch.of(arguments["batch"], 0, (0, 0, 0))
        results, returned.structure = pytree.tree_flatten(function(**arguments))
        returned.fixed = blanked(results)
        return tensors_in(results)

    inputs = tensors_in(leaves)
    with recorder.installed():
        mutating = make_fx(flat, tracing_mode="fake")(*inputs)
    # In a second trace, since `functionalize` knows no composite operator such as `square_`.
    module = make_fx(torch.func.functionalize(mutating), tracing_mode="fake")(*inputs)
    for node in list(module.graph.nodes):
        if node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder":
            module.graph.erase_node(node)  # A block overwrites only inputs that nothing else reads.
        elif "seeds" in held and torch.Tag.nondeterministic_seeded in getattr(
            node.target, "tags", ()
        ):
            _draw_outside(node, recorder)
    _pass_tokens(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()

    def pack(tensors: Sequence[Tensor]) -> Any:
        return returned.structure.unflatten(filled(returned.fixed, tensors))

    return module.forward, recorder.sites, pack


def _draw_outside(node: Any, recorder: Recorder) -> None:
    """Inductor's own generator is seeded once for a graph, so recompute would draw other masks."""
    graph, draw, value = node.graph, node.target, node.meta["val"]
    given = node.args, dict(node.kwargs)
    operands = [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, fx.Node)]
    arguments = pytree.tree_map_only(fx.Node, lambda _: Tensor, given)
    site = recorder.add(lambda _, args, options: draw(*args, **options), arguments)
    with graph.inserting_before(node):
        call = graph.call_function(_OUTSIDE, (None, site, operands, describe(tensors_in(value))))
        if isinstance(value, Tensor):
            items = {node: 0}
        else:
            items = {user: len(tensors_in(value[: user.args[1]])) for user in node.users}
        for item, place in items.items():
            item.replace_all_uses_with(graph.call_function(getitem, (call, 1 + place)))
    for replaced in dict.fromkeys([*items, node]):
        graph.erase_node(replaced)


def _pass_tokens(graph: fx.Graph) -> None:
    """Chain the calls of `outside`, and return the last one's token after the results."""
    if not (calls := [node for node in graph.nodes if node.target is _OUTSIDE]):
        return
    with graph.inserting_before(calls[0]):
        token = graph.call_function(torch.ops.aten.empty.memory_format, ([1],))
    for call in calls:
        call.update_arg(0, token)
        with graph.inserting_after(call):
            token = graph.call_function(getitem, (call, 0))
    output: Any = graph.output_node()
    output.update_arg(0, [*output.args[0], token])
