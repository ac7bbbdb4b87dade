from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import pytest
import torch
from hypothesis import HealthCheck, given, settings

from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import DEVICE, Block, Graph, Op, Origin, Region, Value
from shardwright.ir.program import BucketOp, Compute, Message, StartExchange, Sweep
from shardwright.ir.text import format_ir, parse_ir
from shardwright.ir.types import COPY, Shard, TensorType, Tiling
from tests.ir import random_ir

SCALAR = TensorType((), torch.float32)

EXAMPLE = """\
mesh pp=2 tp=2

trainable layers.0.qkv.weight: f32[12,4]{tp: shard(0, 2x(8+2+2))}
frozen table: bf16[5,4]
buffer steps: i64[]

constants {
  %positions: i64[7] = arange(7, dtype=i64, device=device)
  return %positions
}

block layer {
  forward(%x: f32[7,4]{tp: copy}) {
    @ qkv (model.py:41 'q = drop(self.qkv(x))')
    %w: f32[12,4]{tp: shard(0, 2x(8+2+2))} = weight('qkv.weight')
    %q: f32[7,12]{tp: shard(1, 2x(8+2+2))} = linear(%x, %w, None)
    @ drop
    %q#1: f32[7,12], %0: bool[7,12] = dropout(%q, 0.1) stream=0
    return %q#1
  }
  backward(%q#2: f32[7,12]) {
    accumulate('qkv.weight', %q#2, %x)
  }
  weight_grad {}
}

call layers.0: layer module=layers.0 layer=True {
  weight qkv.weight
  weight table = table
  scalar scale = 0.5
}
call 'the loss': layer chunk=1

micro_batches 2

stage 0 {
  bucket layers.0 zero=3 {
    layers.0.qkv.weight
  }
  routine(backward, chunk=0) {
    sweep(calls=range(0, -1, -1)) {
      start_all_gather(bucket=-1, when=first)
      compute(backward)
    }
  }
  step {
    start_exchange(peer=1, receives=(backward(cut=0, micro_batch=1),))
    run(backward, chunk=0, micro_batch=1)
    sum_tied(table, stages=(0, 1))
    update()
  }
}
"""


def structure(item, numbers):
    """Everything in `item` as plain data, with values numbered by identity."""
    if isinstance(item, Value):
        return numbers.setdefault(item, len(numbers)), item.name, item.type
    if is_dataclass(item):
        return type(item), [structure(getattr(item, f.name), numbers) for f in fields(item)]
    if isinstance(item, Mapping):
        return structure(tuple(item.items()), numbers)
    if isinstance(item, tuple):
        return [structure(element, numbers) for element in item]
    return type(item), repr(item)


def assert_round_trips(ir):
    text = format_ir(ir)
    parsed = parse_ir(text)
    assert format_ir(parsed) == text
    assert structure(parsed, {}) == structure(ir, {})


def graph_of(*ops):
    return Graph({}, {"b": Block("b", {"forward": Region(ops=ops)})}, ())


seeded = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@seeded
@given(random_ir.graphs)
def test_graphs_round_trip(graph):
    assert_round_trips(graph)


@seeded
@given(random_ir.programs)
def test_programs_round_trip(program):
    assert_round_trips(program)


def test_special_arguments_round_trip():
    inf, nan = float("inf"), float("nan")
    numbers = (inf, -inf, nan, -0.0, 1e-7, 1e22, 1, 1.0, True, -(2**70))
    complexes = (complex(-0.0, -0.0), complex(nan, -inf), complex(inf, nan), 1e-9j)
    others = ((), ((),), ((1, (2,)),), torch.half, DEVICE, Tiling(2, (), 3), "device", "f32")
    assert_round_trips(graph_of(Op("f", (*numbers, *complexes, *others), {}, ())))


@pytest.mark.parametrize("name", random_ir.AWKWARD_NAMES, ids=ascii)
def test_any_name_can_stand_anywhere(name):
    x, y = (Value(SCALAR.placed(name, COPY), name) for _ in range(2))
    first = Op(name, (name,), {name: name}, (x, y), Origin(name, name, 1, name))
    assert_round_trips(graph_of(first, Op(name, (y, x), {}, ()), Op(name, (), {}, ())))


def test_the_example_prints_as_written():
    assert format_ir(parse_ir(EXAMPLE)) == EXAMPLE


def test_the_example_means_what_it_says():
    program = parse_ir(EXAMPLE)
    block = program.graph.blocks["layer"]
    _, linear, dropout = block.forward.ops
    assert linear.origin == Origin("qkv", "model.py", 41, "q = drop(self.qkv(x))")
    assert linear.result.type.placement("tp") == Shard(1, Tiling(2, (8, 2, 2)))
    assert [value.name for value in dropout.results] == ["q", ""]
    assert block.saved("forward") == block.forward.inputs
    assert block.phases["backward"].ops[0].origin == Origin()
    assert program.graph.calls[0].weights == {"qkv.weight": "layers.0.qkv.weight", "table": "table"}
    (stage,) = program.stages
    body = BucketOp("start_all_gather", -1, "first"), Compute("backward")
    assert stage.routines[0].body == (Sweep(range(0, -1, -1), body),)
    assert stage.step[0] == StartExchange(1, receives=(Message("backward", 0, 1),))


def test_origins_can_be_left_out():
    lines = [line for line in EXAMPLE.splitlines(keepends=True) if "@" not in line]
    assert format_ir(parse_ir(EXAMPLE), origins=False) == "".join(lines)


def test_hand_written_text_may_be_loose():
    graph = parse_ir("""
        // A comment.
        block b { forward(%x: float32[ 2, 3 ]{tp: replicate},) {  // Another.

            log("x", (%x))
            return %x }}""")
    assert format_ir(graph) == (
        "block b {\n  forward(%x: f32[2,3]) {\n    log('x', (%x,))\n    return %x\n  }\n}\n"
    )


def test_operators_may_share_a_region():
    x = Value(SCALAR, "x")
    op = Op("function", (), {}, (), regions=(Region((x,), (), (x,)),))
    text = format_ir(graph_of(op, op))
    assert format_ir(parse_ir(text)) == text


def test_a_graph_with_an_undefined_value_still_prints():
    assert "neg(%lost)" in format_ir(graph_of(Op("neg", (Value(SCALAR, "lost"),), {}, ())))


def test_an_argument_without_a_text_form_is_refused():
    with pytest.raises(TypeError, match="list"):
        format_ir(graph_of(Op("view", ([1, 2],), {}, ())))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%w, None", "%w ^None", "expected `)` or `,`, found `None`"),
        ("%w, None", "%w, ^$", "unexpected character '$'"),
        ("%w, None", "^%v, None", "unknown value `%v`"),
        ("%w, None", "%w, ^none", "unknown constant `none`"),
        ("%w, None", "^t(%w)", "operators do not nest"),
        ("%w, None", r"^'\x'", "not valid in Python"),
        ("%q#1: ", "^%q: ", "`%q` is defined twice"),
        ("bf16", "^bf61", "unknown dtype `bf61`"),
        ("tp: copy", "tp: ^cpy", "unknown placement `cpy`"),
        ("weight_grad", "^sideways", "unknown phase `sideways`"),
        ("weight_grad", "^backward", "`backward` is given twice"),
        ("buffer steps", "buffer ^table", "`table` is given twice"),
        ("buffer steps: i64[]", "^mesh dp=2", "`mesh` is given twice"),
        ("return %q#1", "return %q#1\n^f()", "nothing can follow `return`"),
        ("'the loss': layer chunk", "^loss: layer chunck", "unexpected keyword argument 'chunck'"),
        ("micro_batches 2\n\nstage ", "stage ^", "needs a line such as `micro_batches 4`"),
        ("stage 0", "stage ^1", "expected stage 0"),
        ("update()", "^updaet()", "unknown instruction `updaet`"),
        ("update()", "^compute(forward)", "`compute` cannot stand here"),
        ("update()", "^update() {}", "`update` has no body"),
        ("update()", "^wait_exchange()", "missing 1 required"),
        ("update()", "wait_exchange(^%x)", "only an operator can use a value"),
        ("run(backward", "^run(back", "the phase of `run` cannot be 'back'"),
        ("range(0, -1, -1)", "^range(0, -1, 0)", "must not be zero"),
    ],
)
def test_errors_point_at_the_mistake(old, new, message):
    before, after = EXAMPLE.replace(old, new, 1).split("^")
    with pytest.raises(UserError) as caught:
        parse_ir(before + after, "example.ir")
    (place,) = caught.value.locations
    assert message in caught.value.message
    assert (place.line, place.column) == (before.count("\n") + 1, len(before.split("\n")[-1]) + 1)
    assert f"example.ir:{place.line}:{place.column}" in str(caught.value)


def test_a_text_that_stops_early_is_reported_at_its_end():
    with pytest.raises(UserError, match=r"found the end of the text\n --> <ir>:2:"):
        parse_ir("block b {\n  forward {")
