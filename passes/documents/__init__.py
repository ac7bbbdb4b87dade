"""Document masks: each document of a packed sample gives what it would give alone.

Attention hides the other documents, and whatever is laid out by position starts again at each
one. The pass follows the positions through every operator, and refuses any other that mixes them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from shardwright.ir.builder import Builder, prune, substitute
from shardwright.ir.graph import DEVICE, Block, Graph, Op, Region, Value
from shardwright.ir.types import Shard
from shardwright.passes import dataflow
from shardwright.passes.base import Pass
from shardwright.passes.documents.axes import Axes, follow, refusal
from shardwright.passes.documents.tables import Documents, OverlappingAxes
from shardwright.passes.tensor.rules import is_pointwise
from shardwright.passes.variants import with_blocks

_OVER_KEYS = frozenset({"softmax", "_safe_softmax", "logsumexp", "amax", "max"})
"""To these, a score of -inf is no score at all."""

Edge = tuple[Axes | None, ...]
"""Of the values between two calls. None is a value that does not depend on the tokens."""


@dataclass(frozen=True)
class MaskDocuments(Pass[Graph, Graph]):
    name = "mask-documents"
    requires = frozenset({"fold"})
    precedes = frozenset({"precision", "tensor", "backward"})
    rules: Mapping[str, str] = field(default_factory=dict)
    """For the user's own operators."""

    def apply(self, graph: Graph) -> Graph:
        head = graph.block_of(graph.calls[-1]).forward
        tokens = next(op.result.shape for op in head.ops if op.kind == "batch")
        if tokens[1] == 1:
            return graph

        @cache
        def mask(block: Block, given: Edge) -> tuple[Block, Edge]:
            masking = _Masking(block.forward, given, tokens, self.rules)
            body = masking.run()
            return Block(block.name, {"forward": body}), tuple(map(masking.axes.get, body.outputs))

        blocks: list[Block] = []
        edge: Edge = ()
        for call in graph.calls:
            block, edge = mask(graph.block_of(call), edge)
            blocks.append(block)
        return with_blocks(graph, blocks)


class _Masking:
    def __init__(
        self, body: Region, given: Edge, tokens: tuple[int, ...], rules: Mapping[str, str]
    ) -> None:
        self.body, self.tokens, self.rules = body, tokens, rules
        self.axes = {value: axes for value, axes in zip(body.inputs, given, strict=True) if axes}
        self.b = Builder()
        self.documents = Documents(self.b, tokens, dataflow.static_values(body))

    def run(self) -> Region:
        for op in self.body.ops:
            self.b.origin = op.origin
            try:
                self.b.append(self._masked(op))
            except OverlappingAxes:
                raise refusal(op, "mixes positions") from None
        return prune(self.b.region(self.body.inputs, self.body.outputs))

    def _masked(self, op: Op) -> Op:
        """The operator on other operands. Its results are the same values as before."""
        if op.kind == "batch":
            self.axes[op.result] = Axes.plain(self.tokens, 1)
        if op.kind == "cross_entropy" or self.axes.keys().isdisjoint(op.operands):
            return op
        if op.kind == "attention":
            return self._attention(op)
        if op.kind in _OVER_KEYS and (keys := self._keys(op)):
            return self._over_keys(op, keys)
        operands, results = follow(op, self.axes, self.rules)
        self.axes.update(zip(op.results, results, strict=True))
        whole = op.results[0].shape, results[0]
        broadcasts = op.kind == "rotary" or is_pointwise(op)
        return op.on(
            self._restarted(op, value, axes, whole if broadcasts else None)
            for value, axes in zip(op.operands, operands, strict=True)
        )

    def _keys(self, op: Op) -> Shard | None:
        """The positions that an operator runs along, if they are one of two in its operand."""
        scores, dim, *_ = *op.args, None
        positions = self.axes[scores].positions if len(op.operands) == 1 else ()
        # The indices that `max` gives would count from the start of the sample.
        if len(positions) != 2 or not set(op.results[1:]).isdisjoint(self.body.used()):
            return None
        for keys in positions:
            spellings = keys.dim, keys.dim - scores.ndim
            if keys.tiling.units == keys.tiling.size and dim in (*spellings, *zip(spellings)):
                return keys
        return None

    def _over_keys(self, op: Op, keys: Shard) -> Op:
        scores = op.args[0]
        axes = self.axes[scores]
        if op.kind.endswith("softmax"):
            self.axes[op.result] = replace(axes, is_masked=True)
        else:
            queries = Axes(axes.sample, tuple(p for p in axes.positions if p != keys))
            self.axes.update(zip(op.results, follow(op, {scores: queries}, {})[1], strict=True))
        return substitute(op, {scores: self.documents.hide_others(scores, scores.shape, axes)})

    def _attention(self, op: Op) -> Op:
        q, k, v, mask = op.args
        for x in (q, k, v):
            if x.shape[::2] != self.tokens or self.axes.get(x) != Axes.plain(x.shape, 2):
                raise refusal(op, "does not run from each position of a sample to each other one")
        self.axes.update(dict.fromkeys(op.results, self.axes[q]))
        shape = *q.shape[:3], k.shape[2]
        scores = Axes.plain(shape, 2, 3)
        if mask is None:
            mask = self.b("zeros", (), dtype=q.dtype, device=DEVICE)
        else:
            present = tuple(p for p in scores.positions if mask.shape[p.dim] > 1)
            wanted = Axes(scores.sample if mask.shape[0] > 1 else None, present)
            own = self.axes.get(mask, Axes(wanted.sample, ()))
            if own.sample != wanted.sample or not set(own.positions) <= set(present):
                raise refusal(op, "has a mask that mixes positions")
            mask = self._restarted(op, mask, wanted, (shape, scores))
        mask = self.documents.hide_others(mask, shape, scores)
        mask.name = "attention_bias"
        return replace(op, args=(q, k, v, mask))

    def _restarted(
        self, op: Op, value: Value, axes: Axes, whole: tuple[Sequence[int], Axes] | None
    ) -> Value:
        """An operand, read by `batch.positions` in each dimension that only lines up with the
        tokens. `whole` is the shape that it broadcasts to, if it does, and the axes of that."""
        own = self.axes[value].positions if value in self.axes else ()
        axes = Axes(axes.sample, tuple(p for p in axes.positions if p not in own))
        if not axes.positions:
            return value
        shape = list(value.shape)
        if axes.sample is None and self.tokens[0] > 1:
            if whole is None:
                raise refusal(op, "reads one table of positions for all samples")
            sizes, sample = whole[0], whole[1].sample
            assert sample is not None
            axes = replace(axes.shifted(len(sizes) - len(shape)), sample=sample)
            shape = [*[1] * (len(sizes) - len(shape)), *shape]
            shape[sample.dim] = sizes[sample.dim]
        return self.documents.restart(value, tuple(shape), axes)
