"""With `data.mask_documents`, a program equals the plain model on each document alone."""

import math

import pytest
import torch
import torch.nn.functional as F

from shardwright.backends.runtime import attention
from shardwright.compiler import UserError
from shardwright.compiler.task import with_loss
from shardwright.compiler.trace import trace
from shardwright.passes.canonicalize import Canonicalize
from shardwright.passes.documents import MaskDocuments
from shardwright.passes.fold import Fold
from tests.loss import nets
from tests.support.oracle import MASKED


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt2", "tp=2 sequence=true loss_chunk=5 z_loss=0.1 schedule=gpipe activations=cpu"),
        ("mistral", "pp=2 schedule=zbv recompute=full micro_batch=1"),  # a sliding window
        ("bloom", "tp=3 recompute=selective"),  # ALiBi, on padded heads merged with samples
        ("HandWritten", "tp=2 sequence=true"),
        ("SequenceFirst", "attention=math"),
    ],
)
def test_each_document_is_as_if_alone(packed, out, name, layout):
    packed(name).check(out, MASKED, layout)


def test_masks_are_neither_sent_nor_saved_and_need_no_collective(packed, out):
    def costs(*settings):
        graph = packed("gpt2").compile(out, "tp=2 pp=2", *settings).lowered.program.graph
        return [
            (
                [value.type for value in block.forward.outputs],
                sum(value.type.nbytes for value in block.saved("forward")),
                [op.kind for op in block.ops() if op.kind.startswith(("all_", "reduce_"))],
            )
            for block in map(graph.block_of, graph.calls)
        ]

    assert costs(MASKED) == costs()


@pytest.mark.parametrize(
    ("way", "line"),
    [
        ("convolution", "self.conv("),
        ("scan", "cumsum"),
        ("shift", "F.pad"),
        ("pooling", "mean"),
        ("linear attention", "x @ (x.mT @ x)"),
        ("sigmoid attention", "sigmoid"),
        ("shifted weights", "+ 0.1"),
        ("fixed weights", "torch.ones"),
        ("attention over features", "scaled_dot_product_attention"),
        ("other samples", "flip"),
    ],
)
def test_any_other_mixing_is_refused_at_its_line(way, line):
    module = nets.Mixing(way).to("meta")
    graph = Fold().apply(Canonicalize().apply(with_loss(trace(module, module, (2, 12)))))
    with pytest.raises(UserError, match="documents cannot be masked") as refusal:
        MaskDocuments().apply(graph)
    assert line in refusal.value.locations[0].text


def test_a_causal_kernel_takes_a_mask_that_hides_whole_tiles():
    q, k, v, dy = (torch.randn(1, 1, 700, 4, requires_grad=True) for _ in range(4))
    documents = torch.arange(700) // 600
    mask = torch.where(documents[:, None] != documents, -math.inf, 0)[None, None]
    with torch.no_grad():
        out, stats = attention.forward(q, k, v, mask, scale=0.5, causal=True)
        gradients = attention.backward(dy, q, k, v, mask, out, stats, scale=0.5, causal=True)
    pieces = zip(*(x.split(600, 2) for x in (q, k, v)), strict=True)
    alone = torch.cat([F.scaled_dot_product_attention(*p, is_causal=True) for p in pieces], 2)
    expected = alone, *torch.autograd.grad(alone, (q, k, v), dy)
    torch.testing.assert_close((out, *gradients), expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_check_follows_documents_masked_targets_and_the_z_loss(packed, out, checked, precision):
    layout = f"z_loss=0.1 precision={precision} train.global_batch=4"
    calls = packed("gpt2").compile(out, MASKED, layout).lowered.program.graph.calls
    report = checked(out, steps=1)
    assert report.fault is None, f"{report}\n{report.fault}"
    outputs = {each.key.subject for each in report.measurements if each.key.kind == "output"}
    assert outputs == set(range(len(calls) - 1))


def test_check_finds_a_table_that_depends_on_the_length(packed, out, checked):
    packed("Fractions").compile(out, MASKED)
    assert "parts from the plain model's in step 1" in str(checked(out, steps=1).fault)
