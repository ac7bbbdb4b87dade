"""A region's values as one rank has them: whole, or only at its own positions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.ir.builder import Builder, prune
from shardwright.ir.context import AXIS, OWN_POSITIONS
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import DEVICE, Block, Op, Origin, Region, Value
from shardwright.ir.types import Shard, TensorType
from shardwright.passes.canonicalize.spellings import reshape
from shardwright.passes.context.rules import FILLED, SUMS, Division, divide
from shardwright.passes.tensor.local import Site, run_locally
from shardwright.passes.variants import unique_name


class Parts(ABC):
    """Builds a new region from an old one, whose values name those of both.

    A part is computed from parts of its operands wherever a rule allows, so that no rank makes a
    whole table or mask just to take some rows of it.
    """

    def __init__(self, region: Region, ranks: int, rules: Mapping[str, str]) -> None:
        self.b, self.ranks, self.rules = Builder(), ranks, rules
        self.producers = region.producers()
        self.made: dict[tuple[Value, Shard | None], Value] = {}
        """A shard of None is the whole value."""

    @abstractmethod
    def positions(self, length: int) -> Value:
        """This rank's places in a sequence of that length."""

    def whole(self, value: Value) -> Value:
        return self.made[value, None]

    def part(self, value: Value, shard: Shard | None) -> Value:
        if shard is None:
            return self.whole(value)
        if (value, shard) not in self.made:
            self.made[value, shard] = self._make_part(value, shard)
        return self.made[value, shard]

    def keep_whole(self, op: Op) -> None:
        results = self.b.clone(op, {value: self.whole(value) for value in op.operands})
        self.made.update({(old, None): new for old, new in zip(op.results, results, strict=True)})

    def run_divided(self, op: Op, division: Division) -> None:
        local = op.on(map(self.part, op.operands, division.operands))
        types = tuple(map(self.local_type, op.results, division.results))
        origin, self.b.origin = self.b.origin, op.origin
        results: Sequence[Value]
        if op.kind in FILLED:
            results = self.b.emit(op.kind, types[0].shape, *op.args[1:], **op.kwargs)
        elif op.kind in SUMS:
            results = self.b.emit(op.kind, *local.args)
            if op.kind != "cross_entropy":  # The ranks add up their losses as they do over dp.
                results = self.across("sum_parts", *results)
        else:
            results = run_locally(self.b, Site(local, types, AXIS, self.ranks))
        self.b.origin = origin
        for old, shard, new in zip(op.results, division.results, results, strict=True):
            new.name, self.made[old, shard] = old.name, new

    def local_type(self, value: Value, shard: Shard | None) -> TensorType:
        if shard is None:
            return value.type
        return replace(value.type.distributed(AXIS, shard, self.ranks), placements=())

    def across(self, kind: str, *args: Any, **kwargs: Any) -> tuple[Value, ...]:
        """Emit one of `ir.context`'s operators."""
        return self.b.emit(kind, *args, **kwargs, axis=AXIS, ranks=self.ranks)

    def apart(self, x: Value, shard: Shard) -> tuple[Value, int]:
        """`x` with a dimension for the positions alone, and that dimension."""
        dim, tiling = shard.dim, shard.tiling
        if tiling.size == tiling.units:
            return x, dim
        repeats, (width,) = tiling.repeats, tiling.widths
        sizes = repeats, x.shape[dim] // (repeats * width), width
        return reshape(self.b, x, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :])), dim + 1

    def _make_part(self, value: Value, shard: Shard) -> Value:
        op = self.producers.get(value)
        if op and (value, None) in self.made and (division := divide(op, value, shard, self.rules)):
            self.run_divided(op, division)
            return self.made[value, shard]
        x, dim = self.apart(self.whole(value), shard)
        taken = self.b("index", x, (*[None] * dim, self.positions(shard.tiling.units)))
        taken = reshape(self.b, taken, self.local_type(value, shard).shape)
        taken.name = value.name or (op.args[0] if op and op.kind == "batch" else "")
        return taken


class Constants(Parts):
    """The graph's constants, to which blocks add the parts that they need."""

    def __init__(self, region: Region, ranks: int, rules: Mapping[str, str]) -> None:
        super().__init__(region, ranks, rules)
        for op in region.ops:
            self.keep_whole(op)
        self._originals = {value.name: value for value in region.outputs}
        self._names = {self.whole(value): value.name for value in region.outputs}
        self._positions: dict[int, Value] = {}

    def positions(self, length: int) -> Value:
        if length not in self._positions:
            check_length(length, self.ranks)
            origin, self.b.origin = self.b.origin, Origin()
            (self._positions[length],) = self.across(OWN_POSITIONS, length, DEVICE)
            self.b.origin = origin
            self.name(self._positions[length], OWN_POSITIONS)
        return self._positions[length]

    def part_of(self, name: str, shard: Shard) -> Value:
        self.b.origin = self.producers[self._originals[name]].origin
        return self.name(self.part(self._originals[name], shard), f"own_{name}")

    def name(self, value: Value, hint: str) -> Value:
        """Make a value one of the outputs, by whose names the blocks read them."""
        if value not in self._names:
            self._names[value] = value.name = unique_name(hint, self._names.values())
        return value

    def region(self, readers: Iterable[Block]) -> Region:
        read = {op.args[0] for block in readers for op in block.ops() if op.kind == "constant"}
        return prune(self.b.region((), (x for x, name in self._names.items() if name in read)))


def check_length(length: int, ranks: int) -> None:
    if length % ranks or length < 2 * ranks:
        fault = "does not divide among" if length % ranks else "is too short for"
        longer = max(2, -(-length // ranks)) * ranks
        raise UserError(
            f"a sequence of {length} positions {fault} cp={ranks} ranks",
            key="parallel.cp",
            note="all ranks hold equally many positions, and at least two",
            help=f"make train.seq_len a multiple of {ranks}, such as {longer}",
        )
