"""Reads a YAML file into nodes, keeping the place of every key and value."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from shardwright.compiler.config.limits import FILE_BYTES, NESTING, VALUES, read_limited
from shardwright.compiler.config.nodes import Node, Origin, shown
from shardwright.ir.diagnostics import Location, UserError

_TAG = "tag:yaml.org,2002:"
_SHORT = r"(?=.{,100}$)"  # Longer digits are text: Python refuses to read thousands of them.
_INTEGER = re.compile(_SHORT + r"[-+]?\d+(_\d+)*$")
_FLOAT = re.compile(_SHORT + r"[-+]?(\d+(_\d+)*\.?(\d+(_\d+)*)?|\.\d+)([eE][-+]?\d+)?$")
_LAYOUT = re.compile(r"^[ \xa0]*(-[ \xa0]+)?([\w.-]+:[ \xa0]+)?", re.MULTILINE)

_SYNTAX_HINTS = {
    "'`'": "remove the ``` lines around the config",
    "'\\t'": "indent with spaces, not tabs",
    "alias": "put quotes around text that starts with *",
    "mapping values are not allowed": "check the indentation, and that each key ends in `: `",
    "escape": "use single quotes around text with backslashes",
    "'{'": "inside { } or [ ], put quotes around an interpolation",
}


def read_text(path: Path) -> str:
    data = read_limited(path, shown(path))
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        at = Location(shown(path), data.count(b"\n", 0, error.start) + 1)
        raise UserError("the file is not UTF-8 text", at=at, help="save it as UTF-8") from None
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    return _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), re.sub(r"\r\n?", "\n", text))


def parse(text: str, path: Path) -> Node:
    """The file's settings, as a mapping."""
    return _Reader(text, path).read()


class _Reader:
    def __init__(self, text: str, path: Path) -> None:
        self.text = text
        self.lines = text.split("\n")
        self.path = path
        self.shown = shown(path)
        self.values = self.characters = 0

    def read(self) -> Node:
        try:
            self.check_extent()
            documents = [
                document
                for document in yaml.compose_all(self.text, yaml.SafeLoader)
                if document.tag != _TAG + "null"
            ]
            if not documents:
                return Node({}, Origin("file", self.path.parent))
            if len(documents) > 1:
                raise UserError(
                    "the file holds more than one YAML document",
                    at=self.place(documents[1].start_mark),
                    help="remove the `---` between them",
                )
            if not isinstance(documents[0], yaml.MappingNode):
                raise UserError(
                    "a config must be a mapping of keys to values",
                    at=self.place(documents[0].start_mark),
                    help="write lines such as `model: {spec: gpt}`",
                )
            return self.node(documents[0], None, ())
        except yaml.MarkedYAMLError as error:
            raise self.syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            at = Location(shown(self.path), self.text.count("\n", 0, error.position) + 1)
            message = f"invalid YAML: the control character U+{error.character:04X}"
            raise UserError(message, at=at, help="remove it, and save the file as UTF-8") from None

    def check_extent(self) -> None:
        """Comes before composing, which recurses."""
        depth = values = 0
        for event in yaml.parse(self.text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            values += isinstance(event, yaml.NodeEvent)
            for limit, amount in ((NESTING, depth), (VALUES, values)):
                if amount > limit.most:
                    raise limit.error("the config", at=self.place(event.start_mark))

    def count(self, item: yaml.Node, at: Location, depth: int) -> None:
        """A few lines of aliases can stand for a config of any size."""
        self.values += 1
        self.characters += len(item.value) if isinstance(item, yaml.ScalarNode) else 0
        amounts = {NESTING: depth, VALUES: self.values, FILE_BYTES: self.characters}
        for limit, amount in amounts.items():
            if amount > limit.most:
                raise limit.error("with its aliases written out, the config", at=at)

    def node(self, item: yaml.Node, key_at: Location | None, parents: tuple[Any, ...]) -> Node:
        at = self.place(item.start_mark, item.end_mark)
        self.count(item, at, len(parents))
        if any(item is parent for parent in parents):
            raise UserError("this value contains itself", at=at, help="remove the alias to it")
        if not item.tag.startswith(_TAG) or item.tag.startswith(_TAG + "python"):
            help = "to include another file, name it under `defaults:`"
            raise UserError(f"the YAML tag `{item.tag}` is not supported", at=at, help=help)
        if isinstance(item, yaml.ScalarNode):
            origin = Origin("file", self.path.parent, at, key_at)
            return Node(self.scalar(item), origin, item.value)
        origin = Origin("file", self.path.parent, key_at or at, key_at)
        if isinstance(item, yaml.MappingNode):
            return Node(self.mapping(item, (*parents, item)), origin)
        return Node([self.node(entry, None, (*parents, item)) for entry in item.value], origin)

    def mapping(self, item: yaml.MappingNode, parents: tuple[Any, ...]) -> dict[Any, Node]:
        inherited: dict[Any, Node] = {}
        own: dict[Any, Node] = {}
        for key, value in item.value:
            at = self.place(key.start_mark, key.end_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise UserError("a key must be a plain name", at=at)
            child = self.node(value, at, parents)
            if key.tag == _TAG + "merge":
                for base in child.value if isinstance(child.value, list) else [child]:
                    if not base.is_mapping:
                        raise UserError("`<<` takes a mapping or a list of mappings", at=at)
                    inherited = base.value | inherited
                continue
            name = int(key.value) if not key.style and _INTEGER.match(key.value) else key.value
            if name in own:
                first = own[name].origin.key_at or at
                raise UserError(f"`{name}` is set twice", at=[first, at], help="keep one of them")
            own[name] = child
        return inherited | own

    def scalar(self, item: yaml.ScalarNode) -> Any:
        """Numbers as people mean them. YAML 1.1 has 3e-4 as text, 010 as 8 and 1:30 as 90."""
        if item.style or self.text.startswith("!!str", item.start_mark.index):
            return item.value
        if _INTEGER.match(item.value):
            return int(item.value)
        if _FLOAT.match(item.value):
            return float(item.value)
        if item.value.lower() in (".inf", "-.inf"):
            return float(item.value.replace(".", ""))
        if item.tag == _TAG + "null":
            return None
        if item.tag == _TAG + "bool":
            return yaml.SafeLoader.bool_values.get(item.value.lower(), item.value)
        return item.value

    def place(self, start: Any, end: Any = None) -> Location:
        width = end.column - start.column if end and end.line == start.line else 1
        text = self.lines[min(start.line, len(self.lines) - 1)]
        return Location(self.shown, start.line + 1, text, start.column + 1, width)

    def syntax_error(self, error: yaml.MarkedYAMLError) -> UserError:
        mark, opened = error.problem_mark, error.context_mark
        assert mark is not None
        note = None
        if opened and (mark.index >= len(self.text.rstrip()) or "simple key" in str(error.context)):
            mark = opened  # The parser gave up later than the mistake.
        elif opened and opened.line != mark.line:
            note = f"{error.context} that starts on line {opened.line + 1}"
        cause = f"{error.context} {error.problem}"
        hint = next((hint for sign, hint in _SYNTAX_HINTS.items() if sign in cause), None)
        if "block" in str(error.context):
            hint = hint or "line up the keys of one section in the same column"
        return UserError(
            f"invalid YAML: {error.problem}", at=self.place(mark), note=note, help=hint
        )
