"""Operators that read `batch.documents` and `batch.positions`, for tensors in any layout."""

import math
from collections.abc import Container
from dataclasses import dataclass

import torch

from shardwright.ir.builder import Builder
from shardwright.ir.graph import Value
from shardwright.ir.types import Shard, TensorType
from shardwright.passes.canonicalize.spellings import permute, reshape
from shardwright.passes.documents.axes import Axes


class OverlappingAxes(ValueError):
    """No reshape gives each axis a dimension of its own."""


@dataclass(frozen=True)
class _Apart:
    """A shape in which each axis has a dimension to itself, and those dimensions."""

    shape: tuple[int, ...]
    sample: int | None
    positions: tuple[int, ...]


def _apart(shape: tuple[int, ...], axes: Axes) -> _Apart:
    sizes: list[int] = []
    dims: dict[Shard | None, int] = {}
    for dim, size in enumerate(shape):
        done = 1
        for shard in sorted(
            (s for s in axes.shards if s.dim == dim), key=lambda s: s.tiling.repeats
        ):
            gap, rest = divmod(shard.tiling.repeats, done)
            if rest:
                raise OverlappingAxes
            sizes += [gap] * (gap > 1)
            dims[shard] = len(sizes)
            sizes.append(shard.tiling.units)
            done *= gap * shard.tiling.units
        sizes += [size // done] * (done == 1 or size > done)
    return _Apart(
        tuple(sizes), dims.get(axes.sample), tuple(sorted(map(dims.__getitem__, axes.positions)))
    )


class Documents:
    """For one block. Each block reads the batch itself, so no stage sends a mask to another."""

    def __init__(self, b: Builder, tokens: tuple[int, ...], static: Container[Value]) -> None:
        self._b, self._static = b, static
        self._type = TensorType(tokens, torch.int64)
        self._fields: dict[str, Value] = {}
        self._restarted: dict[tuple[Value, tuple[int, ...], Axes], Value] = {}

    def hide_others(self, x: Value, shape: tuple[int, ...], axes: Axes) -> Value:
        """`x`, which broadcasts to `shape`, with -inf where two positions' documents differ."""
        b, apart = self._b, _apart(shape, axes)
        is_merged = apart.shape != shape
        other = b("ne", *(self._along("documents", apart, dim) for dim in apart.positions))
        other.name = "other_document"
        hidden = b("where", other, -math.inf, reshape(b, x, apart.shape) if is_merged else x)
        hidden.name = x.name
        return reshape(b, hidden, shape) if is_merged else hidden

    def restart(self, table: Value, shape: tuple[int, ...], axes: Axes) -> Value:
        """Read a table at each token's place in its document, rather than in the sample.

        The result has `shape`, which is the table's but for the samples that it was broadcast to.
        """
        key = table, shape, axes
        if key not in self._restarted:
            first = len(self._b.ops)
            self._restarted[key] = self._restart(table, shape, axes)
            for op in self._b.ops[first:]:
                op.result.name = op.result.name or table.name
        return self._restarted[key]

    def _restart(self, table: Value, shape: tuple[int, ...], axes: Axes) -> Value:
        b, apart = self._b, _apart(shape, axes)
        lookup = b.made_by(table, "lookup")
        if lookup and table in self._static and all(x.dim < len(shape) - 1 for x in axes.shards):
            weight, ids, padding = lookup.args
            origin, b.origin = b.origin, lookup.origin
            rows = b("lookup", weight, self.restart(ids, shape[:-1], axes), padding)
            b.origin = origin
            return rows
        has_samples = table.type.numel == math.prod(shape)
        if apart.sample is not None and has_samples and table not in self._static:
            x = reshape(b, table, apart.shape)
            for dim in apart.positions:
                x = b("take_along_dim", x, self._along("positions", apart, dim), dim)
            return reshape(b, x, shape)
        return reshape(b, self._gather(self._for_one_sample(table, shape, apart), apart), shape)

    def _for_one_sample(self, table: Value, shape: tuple[int, ...], apart: _Apart) -> Value:
        """A document alone is the first sample of its batch."""
        one = math.prod(shape) // self._type.shape[0]
        if apart.sample is None or (table.type.numel == one and apart.shape == shape):
            return table
        if table.type.numel != math.prod(shape):
            table = self._b("expand", table, shape)
        return self._b("select", reshape(self._b, table, apart.shape), apart.sample, 0)

    def _gather(self, table: Value, apart: _Apart) -> Value:
        """The result lacks the dimensions of one element."""
        b, positions = self._b, apart.positions
        dims = [dim for dim, size in enumerate(apart.shape) if size > 1 and dim != apart.sample]
        before = [dim for dim in dims if dim < positions[0]]
        after = [dim for dim in dims if dim not in (*before, *positions)]
        table = reshape(b, table, tuple(apart.shape[dim] for dim in dims))
        table = permute(b, table, [dims.index(dim) for dim in (*before, *positions, *after)])
        places = self._field("positions")
        if len(positions) == len(after) == 1 and not before and table.dtype.is_floating_point:
            picked = b("lookup", table, places, None)  # whose gradient is summed in fp32
        else:
            pair = len(positions) == 2
            indices = [b("unsqueeze", places, dim) for dim in (2, 1)] if pair else [places]
            picked = b("index", table, (*[None] * len(before), *indices))
        # The samples now stand before the positions. A single one may stay there.
        order = [*before, positions[0] - 0.5 if apart.sample is None else apart.sample]
        order += [*positions, *after]
        return permute(b, picked, [order.index(dim) for dim in sorted(order)])

    def _along(self, name: str, apart: _Apart, dim: int) -> Value:
        """A field of the batch, shaped to broadcast with its positions in `dim`."""
        field = self._field(name)
        if apart.sample is not None and apart.sample > dim:
            field = self._b("transpose", field, 0, 1)
        shape = (size if d in (apart.sample, dim) else 1 for d, size in enumerate(apart.shape))
        return reshape(self._b, field, tuple(shape))

    def _field(self, name: str) -> Value:
        if name not in self._fields:
            self._fields[name] = self._b.declare("batch", name, type=self._type, name=name)
        return self._fields[name]
