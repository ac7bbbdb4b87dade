"""16-bit programs are about as near to fp32 as the plain model is under autocast."""

import pytest
import torch
import torch.nn.functional as F

from bench import convergence
from shardwright.compiler import compile_program
from shardwright.ir.strategy import DTYPES
from tests.support import mixed_nets
from tests.support.oracle import module_case, read_outcome
from tests.support.ranks import run_program

SCALE = 1024
WHOLE, EACH = 2, 4
"""Multiples of autocast's error. Ours is another draw, and rounds the residual stream too."""


def plain_gradients(case, precision):
    samples = torch.from_numpy(case.tokens.astype("int64")).unfold(
        0, case.seq_len + 1, case.seq_len
    )
    batch = samples[: case.global_batch]
    with torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32"):
        output = case.module.train()(batch[:, :-1].contiguous())
    logits = getattr(output, "logits", output).float()
    loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
    names, parameters = zip(*case.module.named_parameters(), strict=True)
    gradients = torch.autograd.grad(SCALE * loss, parameters)
    return {name: gradient / SCALE for name, gradient in zip(names, gradients, strict=True)}


def our_gradients(case, out, precision, layout):
    """One step of SGD at a rate of 1 subtracts the gradient from the master weights."""
    settings = [f"train.precision={precision}", "train.steps=1", "optimizer.lr=1"]
    settings += [f"train.loss_scale.initial={SCALE}"] * (precision == "fp16")
    case.compile(out, layout, *settings)
    run_program(out)
    weights = read_outcome(out).weights
    return {name: p.detach() - weights[name] for name, p in case.module.named_parameters()}


def errors(gradients, exact):
    return torch.stack([(gradients[name] - exact[name]).norm() for name in exact])


def assert_as_near(found, autocast, names):
    assert found.norm() <= WHOLE * autocast.norm()
    # A gradient that is truly zero, as a key bias's is, holds only the rounding of its neighbours.
    allowed = EACH * autocast.clamp(min=float(autocast.median()) / 10)
    assert [name for name, fits in zip(names, found <= allowed, strict=True) if not fits] == []


@pytest.mark.parametrize(
    ("name", "precision", "layout"),
    [
        ("llama", "bf16", "dp=2 tp=2 sequence=true zero=3 recompute=full"),
        ("gpt2", "fp16", "tp=3 sequence=true recompute=selective memory.loss_chunk=5"),
        ("gemma2", "fp16", "dp=2 pp=2 zero=2 schedule=zero_bubble"),
        ("bloom", "bf16", "dp=2 zero=1 train.reduce_precision=bf16 memory.offload.params=cpu"),
    ],
)
def test_each_gradient(family, out, name, precision, layout):
    case = family(name)
    exact = plain_gradients(case, "fp32")
    found = errors(our_gradients(case, out, precision, layout), exact)
    assert_as_near(found, errors(plain_gradients(case, precision), exact), exact)


@pytest.mark.parametrize("layer", mixed_nets.LAYERS)
def test_layers_that_were_written_for_fp32(tmp_path, out, layer):
    """Some overflow under the CPU's fp16 autocast, so bf16's error stands in, less three bits."""
    model = {"module": {"_target_": f"{mixed_nets.__name__}.Net", "layer": layer}}
    case = module_case(tmp_path, mixed_nets.Net(layer), model)
    exact = plain_gradients(case, "fp32")
    found = errors(our_gradients(case, out, "fp16", ""), exact)
    assert_as_near(found, errors(plain_gradients(case, "bf16"), exact) / 8, exact)


def test_master_weights_start_where_fp32_does(tmp_path):
    starts = []
    for precision in ("fp32", "bf16"):
        out = tmp_path / precision
        config = {
            "model": {"spec": "gpt", "args": {"layers": 1, "hidden": 16, "heads": 2}},
            "train": {"steps": 1, "seq_len": 8, "precision": precision},
            "optimizer": {"name": "sgd", "lr": 1e-30},
        }
        run_program(compile_program(config, [f"out={out}"]).out)
        starts.append({name: w for name, w in read_outcome(out).weights.items() if w.ndim == 2})
    torch.testing.assert_close(*starts, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "precision"), [("gpt2", "bf16"), ("llama", "fp16")])
def test_the_losses_on_real_text(tmp_path, family, precision):
    """The start of `make bench-convergence`, at a rate that learns something in so few steps."""
    curves = convergence.train_all(
        tmp_path, family, [precision], seed=0, steps=20, lr=1e-3, run=run_program
    )
    ours, autocast = (
        convergence.distance(curves, f"{s} {precision}") for s in ("ours", "autocast")
    )
    assert curves["fp32"][-1] < curves["fp32"][0] - 0.5
    assert 0 < ours <= WHOLE * autocast
