"""One block on a rank's positions."""

from shardwright.ir import operators
from shardwright.ir.builder import prune
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.strategy import Mesh
from shardwright.ir.types import Shard
from shardwright.passes import dataflow
from shardwright.passes.canonicalize.spellings import reshape
from shardwright.passes.context.attention import attend
from shardwright.passes.context.parts import Constants, Parts, check_length
from shardwright.passes.context.rules import Division, along, divide, position_rule, refusal

Edge = tuple[Shard | None, ...]
"""Where the positions lie in the values between two calls. None is a value that stays whole."""

_REPEATS_HEADS = frozenset({"expand", "repeat_interleave"})


def split_block(body: Region, given: Edge, constants: Constants, mesh: Mesh) -> tuple[Region, Edge]:
    block = _Block(body, constants, mesh)
    inputs = list(map(block.receive, body.inputs, given))
    for op in body.ops:
        block.add(op)
    edge = tuple(map(block.split.get, body.outputs))
    region = prune(block.b.region(inputs, list(map(block.part, body.outputs, edge))))
    for op in filter(block.alike.__contains__, region.ops):
        if op.kind == "watch":
            raise refusal(op, "measures a value that every rank has whole", "watch other modules")
        if operators.is_random(op):
            raise refusal(op, "draws random numbers for a whole sequence")
    return region, edge


class _Block(Parts):
    def __init__(self, body: Region, constants: Constants, mesh: Mesh) -> None:
        super().__init__(body, constants.ranks, constants.rules)
        self.constants, self.mesh = constants, mesh
        self.split: dict[Value, Shard] = {}
        """The activations of which a rank has only a part."""
        self.located: dict[Value, Shard] = {}
        """Where the positions lie in what follows from the batch alone, which all ranks have."""
        self.alike: set[Op] = set()
        """The new operators that every rank runs on the same operands."""
        self._unlearnt = dataflow.derived_from(body, lambda op: op.kind != "weight")
        self._leaves: dict[Value, Value] = {}

    def receive(self, value: Value, shard: Shard | None) -> Value:
        self.split |= {value: shard} if shard else {}
        self.made[value, shard] = Value(self.local_type(value, shard), value.name)
        return self.made[value, shard]

    def add(self, op: Op) -> None:
        self.b.origin = op.origin
        if op.kind == "batch" and op.result.ndim == 2:
            check_length(op.result.shape[1], self.ranks)
            self.located[op.result] = along(op.result, 1)
        if self._unlearnt.issuperset(op.results):
            if division := self._division(op, self.located):
                self.located |= _positions_in(op, division)
            self._keep(op)
        elif op.kind == "attention" and all(map(self._is_by_position, op.args[:3])):
            self.split |= {result: along(result, 2) for result in op.results}
            for old, new in zip(op.results, attend(self, op, self.mesh), strict=False):
                new.name, self.made[old, self.split[old]] = old.name, new
        elif any(value in self.split or value in self.located for value in op.operands):
            self._divide(op)
        else:
            self._keep(op)

    def _keep(self, op: Op) -> None:
        self.keep_whole(op)
        self.alike.add(self.b.ops[-1])

    def _divide(self, op: Op) -> None:
        is_split = not self.split.keys().isdisjoint(op.operands)
        if division := self._division(op, self.split if is_split else self.located):
            self.run_divided(op, division)
            self.split |= _positions_in(op, division)
        elif position_rule(op, self.rules):
            raise refusal(op, "mixes positions")
        else:
            raise refusal(op, "is not known to treat each position alike")

    def _division(self, op: Op, known: dict[Value, Shard]) -> Division | None:
        """Where two sets of positions meet, as in scores, the first stays split: the queries."""
        found = (divide(op, x, known[x], self.rules) for x in op.operands if x in known)
        return min(filter(None, found), key=_first_dim, default=None)

    def _is_by_position(self, x: Value) -> bool:
        return x not in self.split or self.split[x] == along(x, 2)

    def positions(self, length: int) -> Value:
        return self._read(self.constants.positions(length))

    def whole(self, value: Value) -> Value:
        if (value, None) not in self.made:
            if self._has_repeated_heads(value):  # Gathered before that, they are fewer.
                self.keep_whole(self.producers[value])
            else:
                x, dim = self.apart(self.part(value, self.split[value]), self.split[value])
                (gathered,) = self.across("gather_positions", x, dim)
                gathered.name = f"all_{value.name or 'positions'}"
                self.made[value, None] = reshape(self.b, gathered, value.shape)
        return self.made[value, None]

    def _has_repeated_heads(self, value: Value) -> bool:
        op = self.producers.get(value)
        if op is None or not is_rearranging(op):
            return False
        grows = op.kind in _REPEATS_HEADS and op.args[0].type.numel < value.type.numel
        return grows or self._has_repeated_heads(op.args[0])

    def _make_part(self, value: Value, shard: Shard) -> Value:
        op = self.producers.get(value)
        if op and op.kind == "constant":
            return self._read(self.constants.part_of(op.args[0], shard))
        return super()._make_part(value, shard)

    def _read(self, constant: Value) -> Value:
        if constant not in self._leaves:
            self._leaves[constant] = self.b.declare("constant", constant.name, type=constant.type)
        return self._leaves[constant]


def is_rearranging(op: Op) -> bool:
    """Whether an operator only views or repeats its one operand."""
    views = op.kind in ("reshape", "unsqueeze", "transpose", "permute", *operators.FREE)
    return (views or op.kind in _REPEATS_HEADS) and len(op.operands) == 1


def _positions_in(op: Op, division: Division) -> dict[Value, Shard]:
    return {x: shard for x, shard in zip(op.results, division.results, strict=True) if shard}


def _first_dim(division: Division) -> int:
    return min((shard.dim for shard in division.results if shard), default=0)
