"""Small hand-written Programs that are correct, for tests to break."""

BLOCKS = """
block embed {
  forward(%ids: i64[2]) {
    %w: f32[5,4] = weight('table')
    %x: f32[2,4] = embedding(%w, %ids)
    return %x
  }
  backward(%dx: f32[2,4]) {
    accumulate_rows('table', %dx, %ids, None)
  }
}
block layer {
  forward(%x: f32[2,4]) {
    %w: f32[4] = weight('scale')
    %y: f32[2,4] = mul(%x, %w)
    return %y
  }
  backward(%dy: f32[2,4]) {
    %w#1: f32[4] = weight('scale')
    %dx: f32[2,4] = mul(%dy, %w#1)
    return %dx
  }
  weight_grad {
    %dw: f32[4] = einsum('bd,bd->d', (%dy, %x))
    accumulate('scale', %dw)
  }
}
"""

# Two stages with a tied table, before the zero pass.
PIPELINE = (
    BLOCKS
    + """
mesh pp=2 dp=1 tp=2
trainable table: f32[5,4]
trainable a.scale: f32[4]{tp: copy}
call embed: embed { weight table }
call a: layer module=a { weight scale }
call head: layer chunk=1 { weight scale = table }
micro_batches 2
stage 0 {
  routine(forward, 0) { sweep(range(0, 2)) { compute(forward) } }
  routine(backward, 0) { sweep(range(1, -1, -1)) { compute(backward) } }
  routine(weight_grad, 0) { sweep(range(1, 2)) { compute(weight_grad) } }
  step {
    run(forward, 0, 0)
    start_exchange(1, sends=(forward(0, 0),))
    run(forward, 0, 1)
    wait_exchange(1)  // the first
    start_exchange(1, sends=(forward(0, 1),), receives=(backward(0, 0),))
    wait_exchange(1)  // the second
    run(backward, 0, 0)
    start_exchange(1, receives=(backward(0, 1),))
    run(weight_grad, 0, 0)
    wait_exchange(1)  // the third
    run(backward, 0, 1)
    run(weight_grad, 0, 1)
    update()  // on 0
  }
}
stage 1 {
  routine(forward, 1) { sweep(range(2, 3)) { compute(forward) } }
  routine(backward, 1) {
    sweep(range(2, 1, -1)) {
      compute(backward)
      compute(weight_grad)
    }
  }
  step {
    start_exchange(0, receives=(forward(0, 0),))
    wait_exchange(0)
    run(forward, 1, 0)
    run(backward, 1, 0)
    start_exchange(0, sends=(backward(0, 0),), receives=(forward(0, 1),))
    wait_exchange(0)
    run(forward, 1, 1)
    run(backward, 1, 1)
    start_exchange(0, sends=(backward(0, 1),))
    wait_exchange(0)  // the last
    update()  // on 1
  }
}
"""
)


def edit(text, *changes):
    """`text` with each `(old, new)` applied in turn to the one place where `old` stands."""
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


TIED = edit(
    PIPELINE,
    ("stage 0 {", "stage 0 {\nbucket embed {}\nbucket a { a.scale }\nbucket tied { table }  // 0"),
    ("stage 1 {", "stage 1 {\nbucket head {}\nbucket tied { table }  // 1"),
    ("update()  // on 0", "sum_copies(tp)\nsum_tied(tied, (0, 1))  // on 0\nupdate()"),
    ("update()  // on 1", "sum_tied(tied, (0, 1))  // on 1\nupdate()"),
)

_GATHER = "start_all_gather(a)\nwait_all_gather(a)"
_SCATTER = "take_grads(0)\ncompute(weight_grad)\nstart_reduce_scatter(0)\nwait_reduce_scatter(0)"
_ZERO_BODIES = {  # The start of the step, then the sweep of each phase.
    0: (
        "",
        "compute(forward)",
        "compute(backward)",
        "compute(weight_grad)\nstart_all_reduce(0, last)\nwait_all_reduce(0, last)",
    ),
    1: (
        _GATHER,
        "compute(forward)",
        "compute(backward)",
        "compute(weight_grad)\nstart_reduce_scatter(0, last)\nwait_reduce_scatter(0, last)",
    ),
    2: (_GATHER, "compute(forward)", "compute(backward)", _SCATTER),
    3: (
        "",
        "start_all_gather(0)\nwait_all_gather(0)\ncompute(forward)\nrelease_weights(0)",
        f"{_GATHER}\ncompute(backward)\nrelease_weights(a)",
        _SCATTER,
    ),
}


def data_parallel(zero):
    """One layer on one stage, with an idle parameter and a buffer."""
    prologue, forward, backward, weight_grad = _ZERO_BODIES[zero]
    return f"""{BLOCKS}
mesh dp=2 tp=2
trainable a.scale: f32[4]{{tp: copy}}
trainable unused: f32[4]
buffer mask: bool[4]
call a: layer module=a {{ weight scale }}
micro_batches 2
stage 0 {{
  bucket a zero={zero} {{
    a.scale
    mask
  }}
  bucket idle zero={zero} {{ unused }}
  routine(forward, 0) {{ sweep(range(0, 1)) {{ {forward} }} }}
  routine(backward, 0) {{ sweep(range(0, -1, -1)) {{ {backward} }} }}
  routine(weight_grad, 0) {{ sweep(range(0, -1, -1)) {{ {weight_grad} }} }}
  step {{
    {prologue}
    run(forward, 0, 0)
    run(backward, 0, 0)
    run(weight_grad, 0, 0)
    run(forward, 0, 1)
    run(backward, 0, 1)
    run(weight_grad, 0, 1)
    sum_copies(tp)
    update()
  }}
}}"""


def chain(owners, steps, micro_batches=1):
    """One layer in each chunk. `owners` gives the chunks' stages, `steps` the stages' lines."""
    lines = [BLOCKS, f"mesh pp={len(steps)}", f"micro_batches {micro_batches}"]
    for chunk in range(len(owners)):
        lines.append(f"trainable c{chunk}.scale: f32[4]")
        lines.append(f"call c{chunk}: layer module=c{chunk} chunk={chunk} {{ weight scale }}")
    for stage, step in enumerate(steps):
        lines.append(f"stage {stage} {{")
        for chunk in (chunk for chunk, owner in enumerate(owners) if owner == stage):
            sweep = f"sweep(range({chunk}, {chunk + 1}))"
            backward = "compute(backward)\ncompute(weight_grad)"
            lines.append(f"routine(forward, {chunk}) {{ {sweep} {{ compute(forward) }} }}")
            lines.append(f"routine(backward, {chunk}) {{ {sweep} {{ {backward} }} }}")
        lines += ["step {", *step, "update()", "}", "}"]
    return "\n".join(lines)
