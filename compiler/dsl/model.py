"""Builds the `model` of a .sw file as an ordinary `nn.Module`."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from lark import Token
from torch import nn

from shardwright.compiler.config import limits
from shardwright.compiler.dsl.expressions import Evaluator
from shardwright.compiler.dsl.forward import ForwardTranslator
from shardwright.compiler.dsl.functions import FUNCTIONS
from shardwright.compiler.dsl.layers import LAYERS, SHADOWED, DefinedModule, Stack
from shardwright.compiler.dsl.signatures import Parameter, Signature, signature_of
from shardwright.compiler.dsl.syntax import (
    Node,
    Source,
    find_model,
    parse_file,
    read_string,
    suggest,
)
from shardwright.compiler.dsl.values import ANY, CONSTANT, FLAG, PARAMETER, SIZE, describe
from shardwright.ir.diagnostics import Location, UserError


def build_model(spec: str, args: Mapping[str, Any]) -> nn.Module:
    """The model of a shipped name or a .sw file, on the current default device."""
    source, tree = parse_file(find_model(spec), "model.spec")
    definitions = _Definitions(source, tree)
    name = definitions.model()
    _check_model_args(definitions.signature(name), args, source.locate(name))
    try:
        model = _ModuleBuilder(definitions, name, callers=()).build(args)
    except RecursionError:
        raise source.error(f"`{name}` is nested too deeply to build", name) from None
    if model._results is not None:
        members = definitions.nodes[name].children[2:]
        (forward,) = (node for node in members if node.data == "forward")
        raise source.error("a model's `forward` must return one tensor: its logits", forward)
    return model


def _check_model_args(signature: Signature, args: Mapping[str, Any], at: Location) -> None:
    names = [parameter.name for parameter in signature.parameters]
    declared = f"the model is {signature}, at {at}"
    for name, value in args.items():
        key = f"model.args.{name}"
        if name not in names:
            help = suggest(str(name), names, "its arguments are")
            message = f"`{key}` is not an argument of the model"
            raise UserError(message, key=key, note=declared, help=help)
        if not CONSTANT.admits(value):
            message = f"`{key}` must be {CONSTANT.description}, but is {describe(value)}"
            raise UserError(message, key=key, note=declared)
    missing = [p.name for p in signature.parameters if p.default is None and p.name not in args]
    if missing:
        raise UserError(
            f"`{signature.name}` needs {', '.join(f'`{name}`' for name in missing)}",
            at=at,
            key="model.args",
            help="set " + " ".join(f"model.args.{name}=..." for name in missing),
        )


class _Definitions:
    """The `module`s and the `model` of one file."""

    def __init__(self, source: Source, tree: Node) -> None:
        self.source = source
        self.nodes: dict[str, Node] = {}
        for node in tree.children:
            if node.data == "strategy":
                continue
            name = node.children[0]
            if name in LAYERS and name not in SHADOWED:
                raise source.error(f"`{name}` is a built-in layer", name, help="rename the module")
            if name in self.nodes:
                raise self.twice(f"`{name}` is defined twice", self.nodes[name].children[0], name)
            self.nodes[name] = node
        self.classes = {name: type(str(name), (DefinedModule,), {}) for name in self.nodes}

    def model(self) -> Token:
        names = [node.children[0] for node in self.nodes.values() if node.data == "model"]
        if not names:
            raise UserError(
                "the file has no `model`",
                at=Location(self.source.file),
                help="declare the outermost module as `model NAME(...) { ... }`",
            )
        if len(names) > 1:
            raise self.twice("a file can hold only one `model`", *names[:2])
        return names[0]

    def signature(self, name: str) -> Signature:
        parameters = [node.children for node in self.nodes[name].children[1].children]
        return Signature(
            str(name),
            [
                Parameter(str(each), ANY, default and self.source.quote(default).strip("`"))
                for each, default in parameters
            ],
        )

    def twice(self, message: str, first: Node | Token, second: Node | Token) -> UserError:
        return UserError(message, at=[self.source.locate(first), self.source.locate(second)])


class _ModuleBuilder(Evaluator):
    """Runs the body of one definition, for one set of arguments."""

    def __init__(self, definitions: _Definitions, name: str, callers: tuple[str, ...]) -> None:
        super().__init__(definitions.source, ChainMap())
        self.definitions = definitions
        self.chain = (*callers, str(name))
        self.module: DefinedModule = definitions.classes[name]()
        self.declared: dict[str, Token] = {}

    def build(self, arguments: Mapping[str, Any]) -> DefinedModule:
        name, parameters, *members = self.definitions.nodes[self.chain[-1]].children
        for parameter, default in (node.children for node in parameters.children):
            given = parameter in arguments
            self._define(parameter, arguments[parameter] if given else self.evaluate(default))

        forwards = [node for node in members if node.data == "forward"]
        for node in members:
            if node.data == "define":
                self._define(node.children[0], self.evaluate(node.children[1]))
            elif node.data == "tie":
                self._tie(node, *node.children)
            elif node.data == "require":
                self._require(*node.children)
        if not forwards:
            raise self.source.error(
                f"`{name}` has no `forward`", name, help="add `forward(x) { return ... }`"
            )
        if len(forwards) > 1:
            raise self.definitions.twice(f"`{name}` has two `forward`s", *forwards[:2])
        translator = ForwardTranslator(self.source, self.scope, self.module, self.definitions.nodes)
        translator.install(forwards[0])
        return self.module

    def _define(self, name: Token, value: Any) -> None:
        if name in self.declared:
            raise self.definitions.twice(f"`{name}` is defined twice", self.declared[name], name)
        self.declared[name] = name
        self.bind(name, value)
        if isinstance(value, nn.Module | nn.Parameter):
            if hasattr(self.module, name):
                raise self.source.error(
                    f"`{name}` is taken by torch.nn.Module", name, help="choose another name"
                )
            setattr(self.module, str(name), value)

    def _tie(self, node: Node, left: Node, right: Node, condition: Node | None) -> None:
        if condition is not None and not self.expect(FLAG, condition):
            return
        old, new = self.expect(PARAMETER, left), self.expect(PARAMETER, right)
        if old is new:
            raise self.source.error("both sides are the same parameter already", node)
        if old.shape != new.shape:
            raise self.source.error(
                f"cannot tie parameters of shapes {list(old.shape)} and {list(new.shape)}", node
            )
        # Every name of the old parameter moves, so that earlier ties hold.
        for path, parameter in list(self.module.named_parameters(remove_duplicate=False)):
            if parameter is old:
                owner, _, attribute = path.rpartition(".")
                setattr(self.module.get_submodule(owner), attribute, new)
        self.scope.update({name: new for name, value in self.scope.items() if value is old})

    def _require(self, condition: Node, message: Token | None) -> None:
        if self.expect(FLAG, condition):
            return
        at = self.source.locate(condition)
        names = condition.scan_values(lambda leaf: leaf in self.scope)
        values = [f"{name} is {describe(self.scope[name])}" for name in dict.fromkeys(names)]
        raise UserError(
            read_string(message, at) if message else f"{self.source.quote(condition)} is not true",
            at=at,
            note=", ".join(values),
        )

    def _binary(self, node: Node, left: Node, sign: Token, right: Node) -> Any:
        first, second = self.evaluate(left), self.evaluate(right)
        if sign == "*" and isinstance(second, nn.Module):
            first, left, second, right = second, right, first, left
        if sign == "*" and isinstance(first, nn.Module):
            count = self.check(SIZE, right, second)
            members = count * (len(list(first.modules())) + len(list(first.parameters())))
            for limit, amount in ((limits.LAYERS, count), (limits.MEMBERS, members)):
                if amount > limit.most:
                    at, note = self.source.locate(node), f"{self.source.quote(right)} is {count:,}"
                    raise limit.error("the model", at=at, note=note)
            return Stack([first, *(self.evaluate(left) for _ in range(count - 1))])
        return self.arithmetic(node, first, second)

    def _call(self, node: Node, callee: Node, *arguments: Node) -> Any:
        name, at = callee.children[0], self.source.locate(node)
        if callee.data == "name" and name in LAYERS and name not in self.definitions.nodes:
            return self._build_layer(node, str(name))
        if callee.data == "name" and name in self.definitions.nodes:
            if name in self.chain:
                cycle = " -> ".join([*self.chain[self.chain.index(name) :], name])
                raise UserError(f"`{name}` contains itself", at=at, note=cycle)
            bound = self.definitions.signature(name).bind(self.arguments(arguments), at)
            return _ModuleBuilder(self.definitions, name, self.chain).build(bound)
        if callee.data == "name" and name not in FUNCTIONS and name not in self.scope:
            raise self.unknown(name, [*LAYERS, *self.definitions.nodes])
        raise self.source.error(
            f"{self.source.quote(callee)} cannot be called outside `forward`",
            callee,
            help="only layers and modules are made here, such as `Linear(8, 8)`",
        )

    def _build_layer(self, node: Node, name: str) -> nn.Module | nn.Parameter:
        build = LAYERS[name].build
        signature = signature_of(name, build)
        arguments = signature.read(self.arguments(node.children[1:]))
        signature.bind(arguments, self.source.locate(node))
        try:
            return build(
                *(each.value for each in arguments if not each.keyword),
                **{each.keyword: each.value for each in arguments if each.keyword},
            )
        except (
            RuntimeError,
            TypeError,
            ValueError,
            OverflowError,
        ) as error:  # sizes that do not fit together, 64 bits or memory
            raise self.source.error(
                f"cannot build {self.source.quote(node)}", node, note=str(error).partition("\n")[0]
            ) from error
