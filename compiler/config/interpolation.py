"""Resolves `${...}` with OmegaConf, one value at a time, so that a failure has a place."""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwright.compiler.config.keys import KEY_TYPES
from shardwright.compiler.config.limits import FILE_BYTES, NESTING, VALUES, nesting
from shardwright.compiler.config.nodes import MISSING, Node, join
from shardwright.ir.diagnostics import UserError, nearest

OmegaConf.register_new_resolver("mul", lambda a, b: float(a) * float(b), replace=True)
OmegaConf.register_new_resolver("when", lambda a, b, yes, no: yes if a == b else no, replace=True)
_REFERENCE = re.compile(r"\$\{\s*(\.*+)([\w.\[\]-]+)\s*\}")


def interpolate(tree: Node) -> Node:
    _check_values(tree, "")
    _References(tree).count(tree, "", 0)
    return _resolve(tree, OmegaConf.create(tree.plain()), "") if _interpolates(tree) else tree


def escape(data: Any) -> Any:
    """Resolved data in a form that interpolation gives back unchanged."""
    if isinstance(data, dict):
        return {key: escape(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [escape(item) for item in data]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", data) if isinstance(data, str) else data


def _check_values(node: Node, key: str) -> None:
    """Finds the values for which OmegaConf would refuse the whole tree."""
    for name, child in node.children():
        if not isinstance(name, str | int | float):
            raise node.error(f"the keys of `{key}` must be text or numbers", key)
        _check_values(child, join(key, name))
    if node.value == MISSING:
        raise node.error(f"`{key}` has no value", key, help=f"add `{key}=...` to the command")
    if not isinstance(node.value, dict | list | str | int | float | None):
        raise node.error(f"`{key}` must be plain data, not a {type(node.value).__name__}", key)
    if _is_interpolation(node):
        if nesting(str(node.value)) > NESTING.most:
            raise NESTING.error(f"the interpolation in `{key}`", at=node.origin.at, key=key)
        try:
            OmegaConf.create([node.value])
        except OmegaConfBaseException:
            help = "write ${section.key}; a literal ${ is written \\${"
            raise node.error(f"the interpolation in `{key}` is malformed", key, help=help) from None


class _References:
    """Values that each repeat the one before would take OmegaConf for ever to write out."""

    def __init__(self, tree: Node) -> None:
        self.tree = tree
        self.counts: dict[str, tuple[int, int]] = {}

    def count(self, node: Node, key: str, depth: int) -> tuple[int, int]:
        """The values and the characters that a node stands for."""
        if key not in self.counts:
            self.counts[key] = 0, 0  # OmegaConf reports a cycle.
            if depth > 2 * NESTING.most:
                raise NESTING.error("a chain of references", at=node.origin.at, key=key)
            parts = [(child, join(key, name)) for name, child in node.children()]
            parts += self._targets(node, key)
            counts = [self.count(*part, depth + 1) for part in parts]
            values = 1 + sum(count[0] for count in counts)
            characters = sum(count[1] for count in counts)
            characters += len(node.value) if isinstance(node.value, str) else 0
            self.counts[key] = values, characters
            for limit, amount in ((VALUES, values), (FILE_BYTES, characters)):
                if amount > limit.most:
                    subject = "with its references written out, the config"
                    raise limit.error(subject, at=node.origin.at, key=key)
        return self.counts[key]

    def _targets(self, node: Node, key: str) -> Iterator[tuple[Node, str]]:
        for dots, path in _REFERENCE.findall(node.value) if _is_interpolation(node) else ():
            start = key.split(".")[: -len(dots)] if dots else []
            target = ".".join([*start, *re.findall(r"[\w-]+", path)])
            if found := self.tree.find(target):
                yield found, target


def _resolve(node: Node, container: Any, key: str) -> Node:
    children = {}
    for name, child in node.children():
        if _is_interpolation(child):
            try:
                value = container[name]
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True)
            except (OmegaConfBaseException, RecursionError) as error:
                raise _explain(error, child, join(key, name)) from None
            child = Node.of(value, child.origin)
        elif isinstance(child.value, dict | list):
            child = _resolve(child, container[name], join(key, name))
        children[name] = child
    return Node(children if node.is_mapping else list(children.values()), node.origin)


def _is_interpolation(node: Node) -> bool:
    return isinstance(node.value, str) and "${" in node.value


def _interpolates(node: Node) -> bool:
    return _is_interpolation(node) or any(_interpolates(child) for _, child in node.children())


def _explain(error: Exception, node: Node, key: str) -> UserError:
    reason = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
    missing = re.search(r"Interpolation key '(.*)' not found", reason)
    match = nearest(missing[1], KEY_TYPES) if missing else None
    help = f"did you mean `${{{match}}}`?" if match else None
    if missing and missing[1].isupper():
        help = f"write ${{oc.env:{missing[1]}}} for the variable, or \\${{ to leave it to a shell"
    return node.error(f"cannot resolve `{key}`", key, note=reason.strip('"'), help=help)
