import copy
import inspect
import linecache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwright.compiler.dsl import build_model
from shardwright.ir.diagnostics import UserError
from tests.dsl.helpers import EXAMPLE, build, randomise, token_ids

SIZES = {"vocab": 11, "layers": 2, "hidden": 8, "heads": 2}


def computing(body):
    """A model whose forward runs `body` on the embedded tokens `x`, and those."""
    model = build(f"""
        model M {{
          e = Embedding(11, 12)
          w = Parameter(12, 12)
          forward(ids) {{ x = e(ids); {body} }}
        }}""")
    return randomise(model), model.e(token_ids())


def attend(q, k, v, scale):
    return (q @ k.mT * scale).softmax(-1) @ v


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return 1 - x / 2 * 3 + -x ** 2", lambda x, w: 1 - x / 2 * 3 + -(x**2)),
        ("return (1 - x) * (2 + x)", lambda x, w: (1 - x) * (2 + x)),
        ("return x @ w", lambda x, w: x @ w),
        ("return linear(x, e.weight * 0 + 1)", lambda x, w: x @ torch.ones(12, 11)),
        ("return gelu(x)", lambda x, w: F.gelu(x)),
        ("return gelu(9 * x, approximate=true)", lambda x, w: F.gelu(9 * x, approximate="tanh")),
        ("return silu(x) + relu(x)", lambda x, w: F.silu(x) + x.relu()),
        ("return tanh(x) - sigmoid(x)", lambda x, w: x.tanh() - x.sigmoid()),
        ("return softmax(x) - softmax(x, dim=1)", lambda x, w: x.softmax(2) - x.softmax(1)),
        ("a, b = split(x, 5, 7); return concat(b, a)", lambda x, w: x.roll(7, -1)),
        ("p = chunk(x, 3); return p[-1] - p[0]", lambda x, w: x[..., 8:] - x[..., :4]),
        ("a, b = x, 2 * x; a, b = b, a; return a", lambda x, w: 2 * x),
        ("half = 1 / 2; m = w; return x @ m * half", lambda x, w: x @ w / 2),
        ("e = e(ids); return e + e(ids)", lambda x, w: 2 * x),
        ("return attention(x, 2 * x, -x, 1, scale=3)", lambda x, w: attend(x, 2 * x, -x, 3)),
    ],
)
def test_forward_computes(body, expected):
    model, x = computing(body)
    torch.testing.assert_close(model(token_ids()), expected(x, model.w))


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("2 + 3 * 4", 14),
        ("20 - 3 - 2", 15),
        ("2 ** 3 ** 2", 512),
        ("-2 ** 2 + 9", 5),
        ("12 / 4", 3),
        ("7 // 2 + 7 % 4", 6),
        ("1_000", 1000),
        ("b", 8),
        ("1 if a > 4 else 2 if a >= 4 else 3", 2),
        ("1 if not a == 4 or b != 8 and true else 2", 2),
        ("1 if true or 1 / 0 > 0 else 2", 1),
        ('1 if kind == "wide" and .5 < 1e0 else 2', 1),
    ],
)
def test_numbers(expression, value):
    model = build(f"""
        model M(a=4, b=2 * a, kind="wide") {{
          size = {expression}
          w = Parameter(size)
          forward(ids) {{ return ids }}
        }}""")
    assert model.w.shape == (value,)


def test_a_model_is_made_of_plain_layers_with_fresh_weights_each():
    model = build_model(str(EXAMPLE), SIZES)
    assert type(model.blocks[0].qkv) is nn.Linear
    assert type(model.blocks[0]) is type(model.blocks[1])
    assert not torch.equal(model.blocks[0].qkv.weight, model.blocks[1].qkv.weight)
    assert not model.blocks[0].qkv.bias.any()
    assert model.head.weight is model.tokens.weight
    assert list(model.state_dict())[:3] == ["tokens.weight", "places.weight", "blocks.0.ln1.weight"]


def test_a_copy_computes_with_its_own_parameters():
    model, _ = computing("return x @ w")
    clone = copy.deepcopy(model)
    nn.init.zeros_(clone.w)
    assert not clone(token_ids()).any()
    assert model(token_ids()).any()


def test_lists_pass_extra_arguments_to_each_layer_and_can_be_indexed():
    model = build("""
        module Add { gain = Parameter(4, fill=2); forward(x, y) { return x * gain + y } }
        model M {
          e = Embedding(11, 4)
          adds = 3 * Add()
          forward(ids) { x = e(ids); return adds[-1](adds(x, y=x), x) - adds.0.gain }
        }""")
    torch.testing.assert_close(model(token_ids()), 31 * model.e(token_ids()) - 2)


def test_modules_take_layers_and_return_groups():
    model = build("""
        module Both(inner) { forward(x) { return x, inner(x) } }
        model M(wide=true) {
          e = Embedding(11, 4)
          both = Both(Linear(4, 4) if wide else Dropout(0.5))
          forward(ids) { a, b = both(e(ids)); return a - b }
        }""")
    x = model.e(token_ids())
    torch.testing.assert_close(model(token_ids()), x - model.both.inner(x))


def test_a_named_layer_times_a_number_is_one_layer_used_again():
    model = build("""
        model M {
          e = Embedding(11, 4); step = Linear(4, 4); loop = step * 2
          forward(ids) { return loop(e(ids)) }
        }""")
    assert len(list(model.parameters())) == 3
    torch.testing.assert_close(model(token_ids()), model.step(model.step(model.e(token_ids()))))


def test_ties_are_transitive():
    model = build("""
        module Pair {
          a = Linear(4, 4); b = Linear(4, 4)
          tie a.weight = b.weight
          forward(x) { return b(a(x)) }
        }
        model M { w = Parameter(4, 4); p = Pair(); tie p.a.weight = w; forward(ids) { return w } }
        """)
    assert model.p.a.weight is model.p.b.weight is model.w


def test_keywords_are_free_as_names_elsewhere():
    model = build("""
        model M(in=4, mesh=11) {
          model = Embedding(mesh, in); tied = Linear(in, in); forwards = Dropout(0)
          forward(ids) { returned = tied(model(ids)); return forwards(returned) }
        }""")
    assert model(token_ids()).shape == (2, 6, 4)


def test_frames_show_the_source_line_and_its_variables():
    model = build_model(str(EXAMPLE), SIZES)
    frames = []

    def record(*_):
        frame = next(each for each in inspect.stack() if each.filename == str(EXAMPLE))
        frames.append((frame.lineno, frame.code_context[0].strip(), set(frame.frame.f_locals)))

    model.blocks[0].proj.register_forward_hook(record)
    model(token_ids())
    line = "x = x + proj(attention(q, k, v, heads=heads, causal=true))"
    assert frames == [(11, line, {".self", "x", "q", "k", "v"})]


@pytest.mark.parametrize(
    "body", ['return __import__("os")', "return self", "return e.__class__", "return x.data"]
)
def test_python_is_out_of_reach(body):
    with pytest.raises(UserError):
        computing(body)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("called", "appelé").encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("  ", "\t").rstrip().encode(),
        lambda text: text.replace(" ", "\xa0").encode(),
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "cr", "tabs", "no-break spaces"],
)
def test_files_as_editors_save_them(encode):
    Path("net.sw").write_bytes(encode(EXAMPLE.read_text()))
    ours, plain = (randomise(build_model(spec, SIZES)) for spec in ("net.sw", str(EXAMPLE)))
    assert torch.equal(ours(token_ids()), plain(token_ids()))
    assert "chunk(qkv(" in linecache.getline("net.sw", 10)
