"""What a layer saves under each kind of recompute, and what repeating the rest costs."""

import functools
from collections import Counter

import pytest

from shardwright.compiler import compile_program
from shardwright.ir.footprint import footprints
from shardwright.ir.operators import COLLECTIVES
from shardwright.ir.verify import verify
from shardwright.passes.costs import matmul_flops
from shardwright.passes.recompute import Recompute
from shardwright.passes.split_backward import SplitBackward
from tests.support.oracle import expand

# The letters of Korthikanti et al., arXiv 2205.05198.
s, b, h, a, t = 2048, 2, 1024, 16, 4
SBH = s * b * h
STATISTICS = 2 * 2 * 4 * s * b
"""The fp32 mean and rstd of two norms, which the paper leaves out."""


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    """The graph of a 16-bit GPT with dropout, before anything is recomputed."""

    @functools.cache
    def differentiated(layout):
        config = {
            "model": {
                "spec": "gpt",
                "args": {"layers": 2, "hidden": h, "heads": a, "dropout": 0.1},
            },
            "train": {"seq_len": s, "micro_batch": b, "precision": "bf16"},
            "out": str(tmp_path_factory.mktemp("gpt")),
        }
        return compile_program(config, expand([layout])).lowered.history["backward"]

    return differentiated


def layer_after(graph, **options):
    graph = Recompute(**options).apply(graph)
    verify(graph)
    return graph.block_of(next(call for call in graph.calls if call.layer))


def saved_bytes(block, device="cpu", phase="forward"):
    return sum(storage.nbytes for storage in footprints(block, device)[phase].saved)


WHOLE, SPLIT, SEQUENCE = (f"attention=math {x}" for x in ("", f"tp={t}", f"tp={t} sequence=true"))


@pytest.mark.parametrize(
    "layout, options, formula, difference",
    [
        (WHOLE, {}, 34 + 5 * a * s / h, STATISTICS),
        (SPLIT, {}, 10 + 24 / t + 5 * a * s / (h * t), STATISTICS),
        (SEQUENCE, {}, 34 / t + 5 * a * s / (h * t), STATISTICS / t),
        # We also repeat both norms (4), the attention's output dropout (1) and GELU (8 / t).
        (SPLIT, {"selective": "full"}, 10 + 24 / t, -SBH * (5 + 8 / t)),
        (SEQUENCE, {"selective": "full"}, 34 / t, -SBH * 13 / t),
        (SPLIT, {"modules": "full"}, 2, 0),
    ],
)
def test_a_gpt_layer_follows_the_published_formulas(gpt, layout, options, formula, difference):
    layer = layer_after(gpt(layout), gathers=layout == SEQUENCE, **options)
    assert saved_bytes(layer) == SBH * formula + difference


def test_selective_repeats_the_scores_alone_and_no_collective(gpt):
    def flops(block):
        return sum(map(matmul_flops, block.ops()))

    def collectives(block):
        return Counter(op.kind for op in block.ops() if op.kind in COLLECTIVES)

    for layout in (SPLIT, SEQUENCE):
        options = {"gathers": layout == SEQUENCE}
        plain = layer_after(gpt(layout), **options)
        selective = layer_after(gpt(layout), selective="full", **options)
        assert flops(selective) - flops(plain) == 2 * b * s * s * h // t
        assert collectives(selective) == collectives(plain)


@pytest.mark.parametrize("device, repeats", [("cpu", 1), ("cuda", 0)])
def test_fused_attention_is_repeated_only_where_its_kernel_keeps_a_matrix(gpt, device, repeats):
    layer = layer_after(gpt("attention=fused"), selective="full", device=device)
    assert [op.kind for op in layer.phases["backward"].ops].count("attention") == repeats
    assert saved_bytes(layer, device) < 22 * SBH


def test_full_recompute_wins_where_both_name_a_layer(gpt):
    graph = Recompute(modules=("blocks.0",), selective="full").apply(gpt(WHOLE))
    first, second = (graph.block_of(call) for call in graph.calls if call.layer)
    assert (saved_bytes(first), saved_bytes(second)) == (2 * SBH, 21 * SBH)


def test_selective_repeats_nothing_outside_the_named_modules(gpt):
    plain, layer = (layer_after(gpt(WHOLE), selective=x) for x in ((), ("blocks.0.ln2",)))
    assert saved_bytes(plain) - saved_bytes(layer) == 2 * SBH + STATISTICS / 2


def test_weight_gradients_wait_on_slices_under_sequence_parallelism(gpt):
    graph = SplitBackward(gathers=True).apply(Recompute(gathers=True).apply(gpt(SEQUENCE)))
    verify(graph)
    # Each matmul's input and output gradient (2 + 6, 2 + 2, 2 + 8, 8 + 2), and fp32 vectors.
    waiting = saved_bytes(graph.blocks["layer"], phase="backward")
    assert 32 * SBH / t <= waiting < 32 * SBH / t + 4 * 8 * h
