"""Checks on a Graph: single assignment, shapes, placements and the links between calls."""

from collections.abc import Iterable
from dataclasses import replace

from shardwright.ir import operators
from shardwright.ir.autocast import widened
from shardwright.ir.chunks import loop_in
from shardwright.ir.diagnostics import VerificationError
from shardwright.ir.graph import Block, Call, Graph, Op, Parameter, Phase, Region, Value
from shardwright.ir.joined import joined_type, keys_of, label
from shardwright.ir.strategy import Mesh
from shardwright.ir.types import PARTIAL, REPLICATE, Shard, TensorType
from shardwright.ir.verify.in_flight import verify_in_flight


def verify_graph(graph: Graph) -> None:
    _verify_region(graph.constants, set(), graph.mesh, "constants")
    for block in graph.blocks.values():
        defined: set[Value] = set()
        for phase, region in block.phases.items():
            _verify_region(region, defined, graph.mesh, f"{block.name}.{phase}")
            _verify_loop(block, phase)
        verify_in_flight(block)
    _verify_chain(graph)
    for matrix in (each for each in graph.parameters.values() if each.muon_steps):
        is_steppable = matrix.role == "trainable" and len(matrix.type.shape) > 1
        _require(is_steppable, matrix.name, "Muon steps only trainable matrices")
    for call in graph.calls:
        _verify_bindings(graph, call)


def _require(condition: object, where: str, problem: str) -> None:
    if not condition:
        raise VerificationError(f"{where}: {problem}")


def _types(values: Iterable[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _verify_region(region: Region, defined: set[Value], mesh: Mesh, place: str) -> None:
    defined.update(region.inputs)
    for index, op in enumerate(region.ops):
        where = f"{place}, operator {index} ({op.kind})"
        _require(defined.issuperset(op.operands), where, "an operand is not defined yet")
        _require(defined.isdisjoint(op.results), where, "a result is defined twice")
        defined.update(op.results)
        for inner in op.regions:
            _verify_region(inner, set(), mesh, where)
        if op.kind in operators.CONVERSIONS.values():
            _verify_conversion(op, mesh, where)
        elif op.kind not in operators.LEAVES:
            _verify_shapes(op, where)
            for axis, _ in mesh.axes:
                _verify_placements(op, axis, place.endswith(".forward"), where)
        for result in op.results:
            _verify_shards(result.type, mesh, where)
    _require(defined.issuperset(region.outputs), place, "an output is not defined")


def _verify_loop(block: Block, phase: Phase) -> None:
    region, where = block.phases[phase], f"{block.name}.{phase}"
    if loop := loop_in(region):
        first = region.ops.index(loop.ops[0])
        _require(region.ops[first:][: len(loop.ops)] == loop.ops, where, "its loop is in pieces")
        kept = (*region.outputs, *block.saved(phase))
        _require(loop.locals.isdisjoint(kept), where, "a chunk outlives its turn of the loop")
        unfinished = any(total in op.operands for op in loop.ops for total in loop.totals)
        _require(not unfinished, where, "the loop reads a total before its last turn")


def _verify_shapes(op: Op, where: str) -> None:
    if op.kind in operators.DECLARED:
        return
    try:
        inferred = operators.infer(op.kind, op.args, op.kwargs)
    except Exception as error:
        raise VerificationError(f"{where}: {error}") from error
    stated = tuple(TensorType(result.shape, result.dtype) for result in op.results)
    _require(stated == inferred, where, f"gives {inferred}, not {stated}")


def _verify_shards(type: TensorType, mesh: Mesh, where: str) -> None:
    for axis, placement in type.placements:
        _require(mesh.size(axis) > 1, where, f"the mesh has no axis {axis}")
        if isinstance(placement, Shard):
            size = placement.tiling.local_size(mesh.size(axis))
            _require(type.shape[placement.dim] == size, where, f"a shard must be {size} long")


def _verify_conversion(op: Op, mesh: Mesh, where: str) -> None:
    value, axis = op.args
    before, after = value.type.placement(axis), op.result.type.placement(axis)
    fits = operators.conversion(before, after) == op.kind
    _require(fits, where, f"cannot take {before} to {after} on {axis}")
    expected = value.type.distributed(axis, after, mesh.size(axis))
    _require(op.result.type == expected, where, f"gives {expected}, not {op.result.type}")


def _verify_placements(op: Op, axis: str, forward: bool, where: str) -> None:
    """The rules that make a lost or a doubled reduction a type error."""
    operands = {value.type.placement(axis) for value in op.operands}
    results = {value.type.placement(axis) for value in op.results}
    if op.kind in ("retag", "wait") or operators.has_effect(op):
        return
    if PARTIAL in operands:
        only_sums = op.kind == "add" and operands == results == {PARTIAL}
        _require(only_sums, where, f"reads a value that still owes a sum over {axis}")
    elif operands <= {REPLICATE}:
        # A split operator's backward may start from replicated data alone.
        whole = results <= {REPLICATE} or not forward
        _require(whole, where, f"has replicated operands but is split over {axis}")
    else:
        _require(REPLICATE not in results, where, f"is split over {axis} but claims to be whole")
        mixed = forward and any(
            value.dtype.is_floating_point and value.type.placement(axis) is REPLICATE
            for value in op.operands
        )
        _require(not mixed, where, f"a replicated operand must become a copy over {axis} first")


def _verify_chain(graph: Graph) -> None:
    names = [call.name for call in graph.calls]
    _require(len(set(names)) == len(names), "calls", "two have the same name")
    previous: Block | None = None
    chunk = 0
    for call in graph.calls:
        _require(call.block in graph.blocks, call.name, f"there is no block {call.block}")
        _require(call.chunk in (chunk, chunk + 1), call.name, "chunks must follow each other")
        block, chunk = graph.block_of(call), call.chunk
        given = _types(previous.forward.outputs) if previous else []
        _require(given == _types(block.forward.inputs), call.name, f"is given {given}")
        if previous and "backward" in block.phases:
            gradients = _types(block.phases["backward"].outputs)
            wanted = _types(previous.phases["backward"].inputs)
            _require(gradients == wanted, call.name, f"returns the gradients {gradients}")
            remaining = iter(value.type.gradient for value in block.forward.inputs)
            fit = all(gradient in remaining for gradient in gradients)
            _require(fit, call.name, "a gradient does not have its input's dual type")
        previous = block


def _verify_bindings(graph: Graph, call: Call) -> None:
    constants = {value.name: value.type for value in graph.constants.outputs}
    for op in graph.block_of(call).ops():
        if op.kind == "weight" or op.kind in operators.ACCUMULATES:
            name, parameter = op.args[0], _bound(graph, call, op)
            if op.kind == "weight":
                _require(op.result.type == parameter.type, call.name, f"{name} has another type")
            else:
                _require(parameter.role == "trainable", call.name, f"{name} takes no gradient")
                _require(_fits(op, parameter), call.name, f"the gradient of {name} does not fit")
        elif op.kind == "constant":
            known = constants.get(op.args[0]) == op.result.type
            _require(known, call.name, f"there is no such constant {op.args[0]}")
        elif op.kind == "scalar":
            _require(op.args[0] in call.scalars, call.name, f"{op.args[0]} is unbound")


def _bound(graph: Graph, call: Call, op: Op) -> Parameter:
    """The parameter that an operator names, or several as one."""
    for key in keys_of(op):
        _require(call.weights.get(key) in graph.parameters, call.name, f"{key} is unbound")
    first, *others = parts = [graph.parameters[call.weights[key]] for key in keys_of(op)]
    if not others:
        return first
    kinds = {(part.role, part.type.dtype, part.type.shape[1:]) for part in parts}
    _require(len(kinds) == 1, call.name, f"{label(op.args[0])} are not of one kind")
    return replace(first, type=joined_type([part.type for part in parts]))


def _fits(accumulation: Op, parameter: Parameter) -> bool:
    """A fused accumulation has no result whose type would show that a collective was lost."""
    if accumulation.kind == "accumulate":
        given, dtype = accumulation.args[1].type, parameter.type.dtype
        same_layout = replace(given, dtype=dtype) == parameter.type.gradient
        return bool(same_layout and given.dtype in (dtype, widened(dtype)))
    a, b, *counts = accumulation.operands
    if any(where is PARTIAL for value in (a, b) for _, where in value.type.placements):
        return False
    if accumulation.kind == "accumulate_rows":
        return a.shape == (*b.shape, parameter.type.shape[1])
    shape = *(each.shape[0] for each in counts), a.shape[-1], b.shape[-1]
    return a.shape[:-1] == b.shape[:-1] and shape == parameter.type.shape
