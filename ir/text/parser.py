"""Text to IR. It checks only what it needs to build the objects; the rest is the verifier's job."""

import re
from collections import ChainMap
from functools import cache
from typing import Any, get_args

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Block, Call, Graph, Op, Origin, Parameter, Phase, Region, Value
from shardwright.ir.program import Bucket, Instruction, Program, Routine, Stage
from shardwright.ir.strategy import Mesh
from shardwright.ir.text.records import construct, read_fields, read_record
from shardwright.ir.text.terms import (
    Mistake,
    Node,
    declare,
    kind_of,
    look_up,
    read_arguments,
    read_hint,
    read_name,
    read_number,
    read_type,
)
from shardwright.ir.text.vocabulary import OPERATOR_CONSTANTS

Scope = ChainMap[str, Value]

_PHASES = {phase: phase for phase in get_args(Phase)}
_TERMINALS = {"_NL": "the end of the line", "$END": "the end of the text"}


def parse_ir(text: str, file: str = "<ir>") -> Graph | Program:
    """Read what `format_ir` wrote. The result is a Program if the text has `micro_batches`."""

    def place(line: Any, column: Any, width: int = 1) -> Location:
        return Location(file, line, text.split("\n")[line - 1], column, width)

    try:
        return _ir(_parser().parse(text + "\n"))
    except UnexpectedCharacters as error:
        at = place(error.line, error.column)
        raise UserError(f"unexpected character {error.char!r}", at=at) from None
    except UnexpectedToken as error:
        expected = " or ".join(sorted(map(_describe, error.accepts or error.expected)))
        raise UserError(
            f"expected {expected}, found {_TERMINALS.get(error.token.type) or f'`{error.token}`'}",
            at=place(error.line, error.column),
        ) from None
    except RecursionError:
        raise UserError("the text is nested too deeply", at=Location(file)) from None
    except Mistake as mistake:
        at = place(mistake.token.line, mistake.token.column, len(mistake.token))
        raise UserError(str(mistake), at=at, help=mistake.help) from None


@cache
def _parser() -> Lark:
    callbacks = dict.fromkeys(("INT", "NUMBER", "TILING"), _check_length)
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", lexer_callbacks=callbacks)


def _check_length(token: Token) -> Token:
    if re.search(r"[0-9]{400}", token):  # Python refuses to read thousands of digits.
        raise Mistake(token, "this number is too long")
    return token


def _describe(terminal: str) -> str:
    if terminal in _TERMINALS:
        return _TERMINALS[terminal]
    if terminal == "INT":
        return "an integer"
    pattern = _parser().get_terminal(terminal).pattern
    return f"`{pattern.value}`" if pattern.type == "str" else f"a {terminal.lower()}"


def _ir(tree: Node) -> Graph | Program:
    graph = _graph(tree)
    micro_batches, stages = _single(tree, "micro_batches"), _all(tree, "stage")
    nested, split = _single(tree, "evaluation"), _single(tree, "split_messages")
    evaluation = _ir(nested) if nested else None
    if nested and not (micro_batches and isinstance(evaluation, Program)):
        raise Mistake(nested, "an evaluation and the text around it each need `micro_batches`")
    if micro_batches and not isinstance(evaluation, Graph):
        count = int(micro_batches.children[-1])
        axis = read_name(split.children[-1]) if split else None
        stages_read = tuple(_stage(*item) for item in enumerate(stages))
        return Program(graph, count, stages_read, evaluation, axis)
    if split:
        raise Mistake(split, "a text with messages needs a line such as `micro_batches 4`")
    if stages:
        raise Mistake(stages[0], "a text with stages needs a line such as `micro_batches 4`")
    return graph


def _all(tree: Node, kind: str) -> list[Node]:
    return [node for node in tree.children if node is not None and kind_of(node) == kind]


def _single(tree: Node, kind: str) -> Node | None:
    """The one child of a kind, if any. The grammar keeps its keyword, for errors to point at."""
    first, *others = _all(tree, kind) or [None]
    if others:
        raise Mistake(others[0], f"`{kind}` is given twice")
    return first


def _graph(tree: Node) -> Graph:
    parameters: dict[str, Parameter] = {}
    for role, name, type, steps in (node.children for node in _all(tree, "parameter")):
        parameter = Parameter(read_name(name), read_type(type), role.value, int(steps or 0))
        declare(parameters, name, parameter)
    blocks: dict[str, Block] = {}
    for name, *phases in (node.children for node in _all(tree, "block")):
        declare(blocks, name, _block(read_name(name), phases))
    constants, mesh = _single(tree, "constants"), _single(tree, "mesh")
    axes = [axis.children for axis in _all(mesh, "axis")] if mesh else []
    sizes = [(read_name(name), int(size)) for name, size in axes]
    return Graph(
        parameters,
        blocks,
        tuple(map(_call, _all(tree, "call"))),
        _region(constants.children[-1], ChainMap()) if constants else Region(),
        Mesh(tuple(each for each in sizes if each[0] != "ep"), dict(sizes).get("ep", 1)),
    )


def _block(name: str, phases: list[Node]) -> Block:
    scope: Scope = ChainMap()
    regions: dict[Phase, Region] = {}
    for phase, region in (node.children for node in phases):
        look_up(_PHASES, phase, "phase")
        declare(regions, phase, _region(region, scope))
    return Block(name, regions)


def _region(tree: Node, scope: Scope) -> Region:
    definitions, *statements = tree.children
    inputs = _define(definitions, scope)
    origin = Origin()
    ops = []
    outputs: tuple[Value, ...] = ()
    for statement in statements:
        if outputs:
            raise Mistake(statement, "nothing can follow `return`")
        if kind_of(statement) == "origin":
            _, module, file, line, text = statement.children
            origin = Origin(read_name(module), read_name(file), int(line or 0), read_name(text))
        elif kind_of(statement) == "op":
            ops.append(_op(statement, origin, scope))
        else:
            outputs = tuple(look_up(scope, name, "value") for name in statement.children)
    return Region(inputs, tuple(ops), outputs)


def _op(tree: Node, origin: Origin, scope: Scope) -> Op:
    def read_operand(node: Node) -> Any:
        if kind_of(node) == "construction":
            raise Mistake(node, "operators do not nest", "name its result on a line of its own")
        if kind_of(node) == "VALUE":
            return look_up(scope, node, "value")
        return look_up(OPERATOR_CONSTANTS, node, "constant")

    definitions, kind, arguments, stream, *regions = tree.children
    args, kwargs = read_arguments(arguments, read_operand)
    results = _define(definitions, scope)
    inner = scope.new_child()
    nested = tuple(_region(region, inner) for region in regions)
    return Op(read_name(kind), args, kwargs, results, origin, nested, stream and int(stream))


def _define(tree: Node | None, scope: Scope) -> tuple[Value, ...]:
    values = []
    for name, type in (node.children for node in tree.children) if tree else ():
        if name in scope.maps[0]:
            raise Mistake(name, f"`{name}` is defined twice")
        scope[name] = Value(read_type(type), read_hint(name))
        values.append(scope[name])
    return tuple(values)


def _call(tree: Node) -> Call:
    name, block, options, *_ = tree.children
    _, fields = read_fields(options)
    prefix = f"{fields['module']}." if fields.get("module") else ""
    weights: dict[str, str] = {}
    for local, parameter in (node.children for node in _all(tree, "weight")):
        declare(weights, local, read_name(parameter) if parameter else prefix + read_name(local))
    scalars: dict[str, float] = {}
    for local, number in (node.children for node in _all(tree, "scalar")):
        declare(scalars, local, read_number(number))
    fields |= {"weights": weights, "scalars": scalars}
    return construct(name, Call, (read_name(name), read_name(block)), fields)


def _stage(index: int, tree: Node) -> Stage:
    if int(number := tree.children[0]) != index:
        raise Mistake(number, f"expected stage {index}: stages are numbered in order from 0")
    step = _single(tree, "step")
    return Stage(
        tuple(read_record(node, Routine) for node in _all(tree, "record")),
        tuple(read_record(node, Instruction) for node in _all(step, "record")) if step else (),
        tuple(map(_bucket, _all(tree, "bucket"))),
    )


def _bucket(tree: Node) -> Bucket:
    name, options, *parameters = tree.children
    _, fields = read_fields(options)
    return construct(name, Bucket, (read_name(name), tuple(map(read_name, parameters))), fields)
