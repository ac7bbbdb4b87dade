"""Random DSL models and random layouts for them, with sizes that seldom divide."""

import math
import random


def draw_model(rng: random.Random):
    """The text of a .sw file, its vocabulary and its number of layers."""
    hidden, vocab = rng.choice([10, 12, 15]), rng.choice([31, 48, 53])
    kinds = [_layer(rng, name, hidden) for name in ("Lower", "Upper")]
    lower, upper = rng.randint(2, 4), rng.randint(2, 3)
    upper_layers = f"shared = Upper()\n  upper = shared * {upper}"
    if rng.random() < 0.8:
        upper_layers = f"upper = {rng.choice(['Upper', 'Lower'])}() * {upper}"
    start = rng.choice(["tokens(ids)", "tokens(ids) + places(positions(ids))"])
    end = rng.choice(["y", "y + x", "y * sigmoid(middle)", "y + x * 0.5 - middle"])
    logits = rng.choice(["{}", "{}", "5 * tanh({} / 5)"]).format(f"head(norm({end}))")
    text = f"""{"".join(kinds)}
model Random() {{
  tokens = Embedding({vocab}, {hidden})
  places = Embedding(16, {hidden})
  lower = Lower() * {lower}
  {upper_layers}
  norm = {_norm(rng, hidden)}
  head = Linear({hidden}, {vocab}, bias={_flag(rng)})
  tie head.weight = tokens.weight if {_flag(rng)}

  forward(ids) {{
    x = {start}
    middle = lower(x)
    y = upper(middle)
    return {logits}
  }}
}}
"""
    return text, vocab, lower + (0 if "shared" in upper_layers else upper)


def _flag(rng):
    return rng.choice(["true", "false"])


def _norm(rng, width):
    return rng.choice([f"LayerNorm({width}, bias={_flag(rng)})", f"RMSNorm({width})"])


def _projections(rng, source, hidden, widths):
    """Layers and statements that make each name from `source`: fused in any order, or apart."""
    names = rng.sample(list(widths), len(widths))
    if len(names) > 1 and rng.random() < 0.6:
        fused, sizes = "_".join(names), ", ".join(str(widths[name]) for name in names)
        layer = f"{fused} = Linear({hidden}, {sum(widths.values())}, bias={_flag(rng)})"
        return [layer], [f"{', '.join(names)} = split({fused}({source}), {sizes})"]
    layers = [f"to_{name} = Linear({hidden}, {widths[name]}, bias={_flag(rng)})" for name in names]
    return layers, [f"{name} = to_{name}({source})" for name in names]


def _attention(rng, source, hidden):
    key_heads, group, size = rng.randint(1, 3), rng.randint(1, 3), rng.choice([4, 6])
    heads = key_heads * group
    widths = {"q": heads * size, "k": key_heads * size, "v": key_heads * size}
    layers, lines = _projections(rng, source, hidden, widths)
    if rng.random() < 0.5:
        lines += [f"q = rotary(q, {heads})", f"k = rotary(k, {key_heads})"]
    if rng.random() < 0.2:
        layers.append(f"q_norm = {_norm(rng, widths['q'])}")
        lines.append("q = q_norm(q)")
    layers.append(f"out = Linear({widths['q']}, {hidden}, bias={_flag(rng)})")
    mixed = f"attention(q, k, v, heads={heads}, kv_heads={key_heads}, causal={_flag(rng)})"
    return layers, [*lines, f"attended = out({mixed})"]


def _mlp(rng, source, hidden):
    width = rng.choice([7, 16, 18, 25])
    activation = rng.choice(["gelu", "silu", "sigmoid", "tanh", "softmax"])
    names = rng.choice([["u"], ["u", "g"]])
    layers, lines = _projections(rng, source, hidden, dict.fromkeys(names, width))
    product = " * ".join([f"{activation}(u)", *names[1:]])
    if rng.random() < 0.3:
        layers.append(f"gain = Parameter({width})")
        product += " * gain"
    layers.append(f"down = Linear({width}, {hidden}, bias={_flag(rng)})")
    return layers, [*lines, f"fed = down({product})"]


def _layer(rng, name, hidden):
    shape = rng.choice(["pre", "post", "parallel"])
    sources = {"pre": ("first(x)", "second(x)"), "post": ("x", "x"), "parallel": ("h", "h")}[shape]
    attention, attend = _attention(rng, "a", hidden)
    mlp, feed = _mlp(rng, "m", hidden)
    between = {"pre": "x = x + attended", "post": "x = first(x + attended)", "parallel": "x = x"}
    result = {"pre": "x + fed", "post": "second(x + fed)", "parallel": "x + attended + fed"}[shape]
    layers = [f"first = {_norm(rng, hidden)}", f"second = {_norm(rng, hidden)}", *attention, *mlp]
    lines = [
        "h = first(x)",
        f"a = {sources[0]}",
        *attend,
        between[shape],
        f"m = {sources[1]}",
        *feed,
    ]
    body = "\n    ".join([*lines, f"return {result}"])
    return "\n  ".join([f"module {name}() {{", *layers, f"forward(x) {{\n    {body}\n  }}\n}}\n"])


def draw_layout(rng: random.Random, layers, most_ranks=8):
    """Overrides for a layout that a model with so many distinct layers can have."""
    while True:
        mesh = {"dp": rng.randint(1, 3), "tp": rng.randint(1, 4), "pp": rng.randint(1, 3)}
        schedule = rng.choice(["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"])
        chunks = 2 if schedule in ("interleaved", "zbv") else 1
        if 2 <= math.prod(mesh.values()) <= most_ranks and mesh["pp"] * chunks <= layers + 1:
            break
    micro_batch = rng.randint(1, 2)
    settings = {
        **mesh,
        "zero": rng.randint(0, 3),
        "sequence": mesh["tp"] > 1 and rng.random() < 0.5,
        "schedule": schedule,
        "chunks": chunks,
        "recompute": rng.choice(["none", "full"]),
        "attention": rng.choice(["fused", "fused", "math"]),
        "micro_batch": micro_batch,
        "train.global_batch": mesh["dp"] * micro_batch * rng.randint(1, 4),
        "train.seq_len": rng.choice([5, 6, 8]),
        "train.grad_clip": rng.choice(["null", 0.5]),
    }
    return " ".join(f"{key}={value}".lower() for key, value in settings.items())
