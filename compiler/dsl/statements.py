"""Reads the `strategy` blocks of a file, without looking at a model or a config."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args, get_type_hints

from lark import Token

from shardwright.compiler.config.schema import Config
from shardwright.compiler.dsl.patterns import Pattern
from shardwright.compiler.dsl.syntax import Node, Source, read_number, suggest
from shardwright.compiler.dsl.values import INTEGER, POSITIVE, PROBABILITY, SIZE
from shardwright.ir.diagnostics import Location
from shardwright.ir.strategy import SplitKind

_AXES = ("dp", "tp", "pp", "cp", "ep")
_SPLITS: dict[str, SplitKind] = {"column": "column", "row": "row"}
_OFFLOADS = ("optimizer", "params", "activations")


@dataclass(frozen=True)
class Setting:
    """The value that a statement or a YAML line gives to a config key."""

    key: str
    value: Any
    at: Location | None


@dataclass(frozen=True)
class Shard:
    patterns: list[Pattern]
    stage: Setting
    """It sets `parallel.zero` only if the patterns turn out to cover the model."""
    within: Location | None


@dataclass(frozen=True)
class Recompute:
    patterns: list[Pattern]
    is_selective: bool
    at: Location


@dataclass
class Statements:
    settings: list[Setting] = field(default_factory=list)
    splits: list[tuple[SplitKind, Pattern]] = field(default_factory=list)
    cuts: list[Pattern] = field(default_factory=list)
    recompute: list[Recompute] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)
    adapted: list[Pattern] = field(default_factory=list)
    lora: list[Setting] = field(default_factory=list)
    """The adapters' numbers. They and `freeze` change the model, before the rest is read."""
    freeze: list[Pattern] = field(default_factory=list)
    standalone: bool = False
    """The file takes the place of the model's own strategy."""
    updates: list[tuple[str, Pattern]] = field(default_factory=list)


def read_statements(source: Source, tree: Node) -> Statements | None:
    """All that the file's strategy blocks say, or None if it has none."""
    blocks = [node for node in tree.children if node.data == "strategy"]
    reader = _Reader(source)
    for block in blocks:
        for node in block.children:
            getattr(reader, f"_{node.data}")(node, *node.children)
    return reader.statements if blocks else None


class _Reader:
    """Has a method for each statement in the grammar, which takes the node's children."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.statements = Statements()

    def _mesh(self, node: Node, *axes: Node) -> None:
        for axis in axes:
            name, size = axis.children
            self._set(f"parallel.{self._word(name, _AXES, 'a mesh axis')}", self._count(size), axis)

    def _split(self, node: Node, patterns: Node, way: Token, axis: Token) -> None:
        kind = _SPLITS[self._word(way, list(_SPLITS), "a way to split")]
        self._word(axis, ["tp"], "an axis that layers are split over")
        self.statements.splits += [(kind, each) for each in self._patterns(patterns, "split")]

    def _replicate(self, node: Node, patterns: Node) -> None:
        self.statements.splits += [("none", each) for each in self._patterns(patterns, "replicate")]

    def _cut(self, node: Node, patterns: Node) -> None:
        balanced = "leave `cut` out to have the stages balanced"
        self.statements.cuts += self._patterns(patterns, "cut before", balanced)

    def _schedule(self, node: Node, name: Token, chunks: Token | None) -> None:
        self._choose("parallel.schedule", name, "a schedule")
        if chunks is not None:
            self._set("parallel.chunks", self._count(chunks), chunks)

    def _sequence(self, node: Node) -> None:
        self._set("parallel.sequence", True, node)

    def _shard(
        self, node: Node, patterns: Node, axis: Token, stage: Token, group: Token | None
    ) -> None:
        self._word(axis, ["dp"], "an axis that ZeRO shards over")
        zero = self._choice("parallel.zero", stage, "a ZeRO stage")
        if group is not None:
            self._set("parallel.zero_group", self._count(group), group)
        within = None if group is None else self.source.locate(group)
        self.statements.shards.append(Shard(self._patterns(patterns, "shard"), zero, within))

    def _keep(self, node: Node, elements: Token) -> None:
        self._set("parallel.keep_whole", self._natural(elements), node)

    def _prefetch(self, node: Node, layers: Token) -> None:
        self._set("parallel.prefetch", self._natural(layers), node)

    def _recompute(self, node: Node, patterns: Node, selectively: Token | None) -> None:
        listed, at = self._patterns(patterns, "recompute"), self.source.locate(node)
        self.statements.recompute.append(Recompute(listed, selectively is not None, at))

    def _chunk(self, node: Node, positions: Token) -> None:
        self._set("memory.loss_chunk", self._natural(positions), node)

    def _attention(self, node: Node, kernel: Token) -> None:
        self._choose("backend.attention", kernel, "a kind of attention")

    def _offload(self, node: Node, what: Token, target: Token) -> None:
        key = f"memory.offload.{self._word(what, _OFFLOADS, 'something to offload')}"
        self._set(key, self._word(target, _choices(key), "a place to offload to"), node)

    def _lora(self, node: Node, patterns: Node, *numbers: Token | None) -> None:
        self.statements.adapted += self._patterns(patterns, "lora")
        kinds = {"rank": SIZE, "alpha": POSITIVE, "dropout": PROBABILITY}
        for (name, kind), text in zip(kinds.items(), numbers, strict=True):
            if text is not None:
                number = kind.read(read_number(text))
                if not kind.admits(number):
                    raise self.source.error(f"the {name} must be {kind.description}", text)
                value = number if name == "rank" else float(number)
                at = self.source.locate(text)
                self.statements.lora.append(Setting(f"model.lora.{name}", value, at))

    def _freeze(self, node: Node, patterns: Node) -> None:
        self.statements.freeze += self._patterns(patterns, "freeze")

    def _update(self, node: Node, patterns: Node, name: Token) -> None:
        rule = self._word(name, ["muon", "adamw"], "a rule for matrices")
        self.statements.updates += [(rule, each) for each in self._patterns(patterns, "update")]

    def _standalone(self, node: Node) -> None:
        self.statements.standalone = True

    def _set(self, key: str, value: Any, node: Node | Token) -> None:
        self.statements.settings.append(Setting(key, value, self.source.locate(node)))

    def _choose(self, key: str, word: Token, description: str) -> None:
        self.statements.settings.append(self._choice(key, word, description))

    def _choice(self, key: str, word: Token, description: str) -> Setting:
        choices = {str(choice): choice for choice in _choices(key)}
        value = choices[self._word(word, list(choices), description)]
        return Setting(key, value, self.source.locate(word))

    def _word(self, word: Token, choices: Sequence[str], description: str) -> str:
        if word.lower() not in choices:
            help = suggest(word, choices) if len(choices) > 1 else f"write `{choices[0]}`"
            raise self.source.error(f"`{word}` is not {description}", word, help=help)
        return word.lower()

    def _count(self, text: Token) -> int:
        number = SIZE.read(read_number(text))
        if not SIZE.admits(number):
            raise self.source.error(f"expected a whole number above 0, but found `{text}`", text)
        return number

    def _natural(self, text: Token) -> int:
        number = INTEGER.read(read_number(text))
        if not INTEGER.admits(number):
            raise self.source.error(f"expected a whole number, but found `{text}`", text)
        return number

    def _patterns(self, node: Node, statement: str, alternative: str = "") -> list[Pattern]:
        return [
            Pattern(str(text), self.source.locate(text), statement, alternative)
            for text in node.children
        ]


def _choices(key: str) -> Sequence[Any]:
    """The values that the schema allows for a key."""
    annotation: Any = Config
    for name in key.split("."):
        annotation = get_type_hints(annotation)[name]
    return get_args(annotation)
