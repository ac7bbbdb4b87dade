"""Reads a Program's records by their dataclass fields, so that a new instruction needs no code."""

from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from lark import Token

from shardwright.ir.text.terms import Mistake, Node, kind_of, look_up, read_arguments
from shardwright.ir.text.vocabulary import LITERALS, RECORDS, field_types


def read_record(tree: Node, expected: Any) -> Any:
    """An instruction, routine, sweep or message, which must be of the type `expected`."""
    name, arguments, *body = tree.children
    record, implied = look_up(RECORDS, name, "instruction")
    if expected is not None and not issubclass(record, expected):
        raise Mistake(name, f"`{name}` cannot stand here")
    args, kwargs = read_fields(arguments)
    if any(body):
        if "body" not in field_types(record):
            raise Mistake(name, f"`{name}` has no body")
        item_type, _ = get_args(field_types(record)["body"])
        kwargs["body"] = tuple(read_record(item, item_type) for item in body[0].children)
    return construct(name, record, (*implied, *args), kwargs)


def read_fields(tree: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return read_arguments(tree, _read_field)


def construct(at: Token, record: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        result = record(*args, **kwargs)
    except TypeError as error:
        raise Mistake(at, str(error).replace(".__init__", "")) from None
    for name, annotation in field_types(record).items():
        if not _conforms(value := getattr(result, name), annotation):
            raise Mistake(at, f"the {name} of `{at}` cannot be {value!r}")
    return result


def _read_field(node: Node) -> Any:
    if kind_of(node) == "NAME":
        return LITERALS.get(node, str(node))
    if kind_of(node) == "VALUE":
        raise Mistake(node, "only an operator can use a value")
    name, arguments = node.children
    if name != "range":
        return read_record(node, expected=None)
    args, kwargs = read_fields(arguments)
    try:
        return range(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise Mistake(name, str(error)) from None


def _conforms(value: Any, annotation: Any) -> bool:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return value in args
    if origin in (Union, UnionType):
        return any(_conforms(value, choice) for choice in args)
    if origin is tuple and args[-1] is Ellipsis:
        return isinstance(value, tuple) and all(_conforms(item, args[0]) for item in value)
    return isinstance(value, origin or annotation)
