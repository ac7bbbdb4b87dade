"""Checks a `forward` and translates it into a Python function.

The function carries the .sw file's name, lines and variable names, so the tracer and tracebacks
cite the user's source. Whatever else it needs has a name that starts with a dot, which no name in
the language does.
"""

import ast
import inspect
import linecache
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from lark import Token
from torch import Tensor, nn

from shardwright.compiler.dsl.expressions import Evaluator
from shardwright.compiler.dsl.functions import FUNCTIONS
from shardwright.compiler.dsl.layers import (
    LAYERS,
    DefinedModule,
    Stack,
    call_layer,
    look_up_positions,
)
from shardwright.compiler.dsl.signatures import Parameter, Signature, signature_of
from shardwright.compiler.dsl.syntax import Node, Source
from shardwright.compiler.dsl.values import OPERAND, TENSOR, Computed, describe
from shardwright.ir.diagnostics import Location, UserError

Code = TypeVar("Code", ast.expr, ast.stmt)

_SELF = ".self"
_TENSOR_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "@": operator.matmul,
}


class ForwardTranslator(Evaluator):
    """Folds all that is known of one built module, and writes code for the tensors."""

    def __init__(
        self,
        source: Source,
        scope: ChainMap[str, Any],
        module: DefinedModule,
        defined: Mapping[str, Node],
    ) -> None:
        super().__init__(source, scope.new_child())
        self.module = module
        self.constructors = {*LAYERS, *defined}
        self.globals: dict[str, Any] = {"__builtins__": {}}
        members = [*module.named_modules(), *module.named_parameters()]
        self.paths = {id(member): path for path, member in members}

    def install(self, forward: Node) -> None:
        """Gives the module its `forward`."""
        inputs, *assignments, result = forward.children
        names = self._distinct(inputs)
        for name in names:
            self.bind(name, Computed(_load(name)))
        body = [statement for node in assignments for statement in self._assign(node)]
        returned = self._tensors(result.children[0])
        body.append(self._placed(ast.Return(returned.code), result))

        definition: Any = ast.parse("def forward(): pass").body[0]
        definition.args.args = [ast.arg(str(name)) for name in (_SELF, *names)]
        definition.body = body
        tree = ast.fix_missing_locations(ast.Module([self._placed(definition, forward)], []))
        exec(compile(tree, self.source.file, "exec"), self.globals)  # noqa: S102
        # Left to itself, linecache would misread a file that is not in UTF-8.
        lines = [line + "\n" for line in self.source.text.split("\n")]
        linecache.cache[self.source.file] = (len(self.source.text), None, lines, self.source.file)

        self.module._inputs = [str(name) for name in names]
        self.module._results = returned.count
        self.module._forward = self.globals.pop("forward")

    def _assign(self, node: Node) -> list[ast.stmt]:
        targets, expression = node.children
        names, value = self._distinct(targets), self.evaluate(expression)
        stores: list[ast.expr] = [ast.Name(str(name), ast.Store()) for name in names]
        if len(names) > 1:
            if not isinstance(value, Computed) or value.count != len(names):
                raise self.source.error(
                    f"cannot unpack {describe(value)} into {len(names)} names", node
                )
            for name in names:
                self.bind(name, Computed(_load(name)))
            stores = [ast.Tuple(stores, ast.Store())]
        elif isinstance(value, Computed):
            self.bind(names[0], Computed(_load(names[0]), value.count, value.is_positions))
        else:
            self.bind(names[0], value)
            return []
        return [self._placed(ast.Assign(stores, value.code), node)]

    def _distinct(self, names: Node) -> list[Token]:
        for position, name in enumerate(names.children):
            if name != "_" and name in names.children[:position]:
                raise self.source.error(f"`{name}` is named twice", name)
        return names.children

    def _tensors(self, node: Node) -> Computed:
        value = self.evaluate(node)
        if isinstance(value, Computed):
            return value
        return Computed(self._code(self.check(TENSOR, node, value)))

    def _values(self, node: Node, *items: Node) -> Computed:
        codes = [self._code(self.expect(TENSOR, item)) for item in items]
        return Computed(ast.Tuple(codes, ast.Load()), count=len(codes))

    def _index(self, node: Node, owner: Node, position: Node) -> Any:
        group = self.evaluate(owner)
        if not isinstance(group, Computed) or group.count is None:
            return self.index(node, group)
        index = self.entry(node, owner, group.count, position)
        return Computed(ast.Subscript(group.code, ast.Constant(index), ast.Load()))

    def _negate(self, node: Node, sign: Token, operand: Node) -> Any:
        value = self.expect(OPERAND, operand)
        return Computed(self._emit(node, operator.neg, [value])) if TENSOR.admits(value) else -value

    def _binary(self, node: Node, left: Node, sign: Token, right: Node) -> Any:
        values = [self.evaluate(left), self.evaluate(right)]
        if not any(isinstance(value, Computed | Tensor) for value in values):
            return self.arithmetic(node, *values)
        if sign not in _TENSOR_OPERATORS:
            help = f"tensors take {' '.join(_TENSOR_OPERATORS)}"
            raise self.source.error(f"`{sign}` works on numbers, not on tensors", node, help=help)
        for side, value in zip((left, right), values, strict=True):
            self.check(TENSOR if sign == "@" else OPERAND, side, value)
        return Computed(self._emit(node, _TENSOR_OPERATORS[sign], values))

    def _call(self, node: Node, callee: Node, *arguments: Node) -> Computed:
        if callee.data != "name":
            return self._call_layer(node, self.evaluate(callee))
        # A number or a tensor does not hide what can be called: `dropout(x, dropout)` works.
        (name,) = callee.children
        for scope in self.scope.maps:
            if isinstance(scope.get(name), nn.Module):
                return self._call_layer(node, scope[name])
        if name in FUNCTIONS:
            return self._call_function(node, str(name))
        if name in self.scope:
            return self._call_layer(node, self.scope[name])
        if name in self.constructors:
            raise self.source.error(
                f"`{name}` makes a layer, which `forward` cannot do",
                node,
                help="give the layer a name above `forward`, and call that",
            )
        layers = [each for each, value in self.scope.items() if isinstance(value, nn.Module)]
        raise self.unknown(name, [*layers, *FUNCTIONS])

    def _call_layer(self, node: Node, layer: Any) -> Computed:
        callee, *arguments = node.children
        name = self.source.quote(callee).strip("`")
        if not isinstance(layer, nn.Module):
            raise self.source.error(f"`{name}` is {describe(layer)}, and cannot be called", callee)
        first = layer
        while isinstance(first, Stack):
            first = first[0]
        names, count = ["x"], None
        if isinstance(first, DefinedModule):
            names, count = list(first._inputs), first._results
        if count is not None and first is not layer:
            raise self.source.error(
                f"the layers of `{name}` return {count} tensors, so they cannot be called in turn",
                callee,
                help=f"return one tensor, or call them one by one, as {name}[0](...)",
            )
        signature = Signature(name, [Parameter(each, TENSOR) for each in names])
        bound = signature.bind(self.arguments(arguments), self.source.locate(node))
        inputs = [bound[each] for each in names]
        is_table = isinstance(layer, nn.Embedding) and getattr(inputs[0], "is_positions", False)
        run: Callable[..., Any] = look_up_positions if is_table else call_layer
        return Computed(self._emit(node, run, [layer, *inputs]), count)

    def _call_function(self, node: Node, name: str) -> Computed:
        function = FUNCTIONS[name]
        signature = signature_of(name, function.run)
        arguments = signature.read(self.arguments(node.children[1:]))
        bound = signature.bind(arguments, self.source.locate(node))
        named = {each.keyword: each.value for each in arguments if each.keyword}
        if "training" in inspect.signature(function.run).parameters:
            named["training"] = Computed(ast.Attribute(_load(_SELF), "training", ast.Load()))
        unnamed = [each.value for each in arguments if not each.keyword]
        code = self._emit(node, function.run, unnamed, **named)
        return Computed(code, function.count(bound), is_positions=name == "positions")

    def _emit(
        self, node: Node, function: Callable[..., Any], unnamed: Sequence[Any], /, **named: Any
    ) -> ast.expr:
        """The code of a call whose failure is reported at `node`."""
        name = f".{len(self.globals)}"
        self.globals[name] = _reporting(function, self.source.quote(node), self.source.locate(node))
        keywords = [ast.keyword(key, self._code(value)) for key, value in named.items()]
        call: ast.expr = ast.Call(_load(name), [self._code(value) for value in unnamed], keywords)
        return self._placed(call, node)

    def _code(self, value: Any) -> ast.expr:
        if isinstance(value, Computed):
            return value.code
        if not isinstance(value, nn.Module | nn.Parameter):
            return ast.Constant(value)
        # Members are fetched at each call, since copying or loading a module replaces them.
        code = _load(_SELF)
        for attribute in self.paths[id(value)].split("."):
            code = ast.Attribute(code, attribute, ast.Load())
        return code

    def _placed(self, code: Code, node: Node) -> Code:
        code.lineno, code.end_lineno = node.meta.line, node.meta.end_line
        code.col_offset, code.end_col_offset = node.meta.column - 1, node.meta.end_column - 1
        return code


def _load(name: str) -> ast.expr:
    return ast.Name(str(name), ast.Load())


def _reporting(function: Callable[..., Any], text: str, at: Location) -> Callable[..., Any]:
    def run(*unnamed: Any, **named: Any) -> Any:
        try:
            return function(*unnamed, **named)
        except UserError as error:
            error.locations = error.locations or [at]
            raise
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            values = (*unnamed, *named.values())
            shapes = " and ".join(str(list(x.shape)) for x in values if isinstance(x, Tensor))
            raise UserError(
                f"cannot compute {text} from {shapes}", at=at, note=str(error).partition("\n")[0]
            ) from error

    return run
