"""Every split that a sharding rule allows is true of the operator's real values."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.backends.runtime import shards
from shardwright.ir import aten
from shardwright.ir.builder import Builder
from shardwright.ir.graph import Value, map_values
from shardwright.ir.types import PARTIAL, REPLICATE, Tiling
from shardwright.passes.tensor.factors import factors_of
from shardwright.passes.tensor.local import Site, run_locally
from shardwright.passes.tensor.rules import SHARDING_RULES, rule_for

RANKS = 2
X = (4, 6, 2)


def t(*shape):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))
    )


def indices(*shape):
    return t(*shape).gt(0).long()


EXAMPLES = [
    ("add", t(*X), t(6, 1)),
    ("where", t(6, 2) > 0, t(*X), t(1)),
    ("expand", t(6, 1), X),
    ("sum", t(*X), (1,), False),
    ("mean", t(*X), (0, 2), True),
    ("mean", t(*X)),
    ("permute", t(*X), (2, 0, 1)),
    ("unsqueeze", t(*X), 1),
    ("split_with_sizes", t(*X), (2, 4), 1),
    ("cat", (t(4, 2, 2), t(*X)), 1),
    ("stack", (t(*X), t(*X) + 1), -2),
    ("slice", t(4, 12), 1, 1, 12, 2),
    ("slice", t(*X), 1, 1, 5, 1),
    ("select", t(*X), 1, 3),
    ("unbind", t(*X), 2),
    ("repeat", t(*X), (1, 2, 1)),
    ("repeat_interleave", t(*X), 3, 1),
    ("constant_pad_nd", t(*X), (0, 0, 1, 2), 0.5),
    ("tril", t(*X), 0),
    ("matmul", t(2, 1, 4, 6), t(2, 6, 2)),
    ("einsum", "bhs,hsd->bd", (t(*X), t(6, 2, 4))),
    ("einsum", "...s,sd->...d", (t(*X), t(2, 4))),
    ("native_layer_norm", t(*X), (2,), t(2), None, 1e-5),
    (
        "gather",
        t(*X),
        1,
        indices(4, 3, 2),
    ),
    ("scatter_add", t(*X), 1, indices(4, 3, 2), t(4, 3, 2)),
    ("slice_scatter", t(*X), t(4, 2, 2), 1, 0, 2, 1),
    ("select_scatter", t(*X), t(4, 2), 1, 0),
    ("topk", t(*X), 2, 1, True, True),
    ("roll", t(*X), (1,), (1,)),
    ("flip", t(*X), (0,)),
    ("linalg_vector_norm", t(*X), 2, (1,), True),
    ("max", t(*X), 1, False),
    ("var", t(*X), (1,), True, True),
    ("index", t(*X), (None, indices(3, 2))),
    ("index", t(*X), (indices(2, 1), indices(4))),
    ("index_select", t(*X), -2, indices(4)),
    ("take_along_dim", t(*X), indices(1, 4, 2), 1),
    ("unfold", t(*X), 1, 2, 2),
    ("diff", t(*X), 1, 1, t(4, 1, 2), None),
    ("conv1d", t(2, 4, 6), t(6, 4, 3), None, (1,), (2,), (1,), 1),
    ("conv1d", t(2, 4, 6), t(6, 4, 3), t(6), (1,), (2,), (1,), 1),
    ("special_expit", t(*X)),
    *((kind, t(*X), 0.5) for kind in ("softshrink", "hardshrink")),
    *((kind, t(*X), 1) for kind in ("sort", "argsort", "cummax", "cummin")),
    *((kind, t(*X), 1) for kind in ("softmax", "cumsum", "logsumexp", "amax", "argmax", "prod")),
]


def run(op, tensors):
    results = aten.execute(op.kind, map_values(op.args, tensors.__getitem__), op.kwargs, "cpu")
    return results if isinstance(results, list | tuple) else [results]


def part(tensor, shard, rank):
    if shard is None:
        return tensor
    tiling = shards.Tiling(shard.dim, *vars(shard.tiling).values())
    return shards.take_shard(tensor, SimpleNamespace(index=rank, size=RANKS), tiling)


def check_splits(kind, *args):
    """Returns how many splits were checked."""
    tensors = {}

    def as_value(arg):
        if isinstance(arg, torch.Tensor):
            tensors[value := Value(aten.type_of(arg))] = arg
            return value
        return tuple(map(as_value, arg)) if isinstance(arg, tuple) else arg

    b = Builder()
    b.emit(kind, *as_value(args))
    (op,), checked = b.ops, 0
    rule, expected = rule_for(op), run(op, tensors)
    for factor in dict.fromkeys(itertools.chain(*map(factors_of, rule.operands + rule.results))):
        sizes = {sibling: rule.sizes[sibling] for sibling in rule.siblings(factor)}
        if factor in rule.whole or any(size % RANKS for size in sizes.values()):
            continue
        split = {name: Tiling(RANKS, (size // RANKS,)) for name, size in sizes.items()}
        before = [rule.shard(layout, split) for layout in rule.operands]
        after = [rule.shard(layout, split) for layout in rule.results]
        operands = [
            Value(v.type.distributed("tp", s or REPLICATE, RANKS))
            for v, s in zip(op.operands, before, strict=True)
        ]
        types = [
            v.type.distributed("tp", s or PARTIAL, RANKS)
            for v, s in zip(op.results, after, strict=True)
        ]
        local = Builder()
        outputs = run_locally(local, Site(op.on(operands), tuple(types), "tp", RANKS))
        found = []
        for rank in range(RANKS):
            held = {
                new: part(tensors[old], s, rank)
                for new, old, s in zip(operands, op.operands, before, strict=True)
            }
            for step in local.ops:
                held.update(zip(step.results, run(step, held), strict=True))
            found.append([held[output] for output in outputs])
        for whole, shard, parts in zip(expected, after, zip(*found, strict=True), strict=True):
            wanted = [part(whole, shard, rank) for rank in range(RANKS)] if shard else whole
            torch.testing.assert_close(list(parts) if shard else sum(parts), wanted)
        checked += 1
    return checked


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example[0])
def test_a_rule_is_true(example):
    assert check_splits(*example) > 0


def test_the_check_catches_a_false_rule(monkeypatch):
    monkeypatch.setitem(SHARDING_RULES, "softmax", SHARDING_RULES["silu"])
    with pytest.raises(AssertionError, match="not close"):
        check_splits("softmax", t(*X), 1)


@st.composite
def reshapes(draw):
    primes = draw(st.lists(st.sampled_from([1, 2, 2, 3]), min_size=1, max_size=6))

    def shape():
        dims = [1]
        for prime in draw(st.permutations(primes)):
            dims = [*dims, prime] if draw(st.booleans()) else [*dims[:-1], dims[-1] * prime]
        return tuple(dims)

    return shape(), shape()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(reshapes())
def test_the_rule_of_any_reshape_is_true(shapes):
    before, after = shapes
    check_splits("reshape", t(*before), after)
