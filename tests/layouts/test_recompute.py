"""Selective recompute and the chunked loss, in whole programs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwright.ir.chunks import loop_in
from shardwright.ir.diagnostics import UserError
from shardwright.ir.operators import COLLECTIVES
from shardwright.passes.chunk_loss import can_chunk, logits_bytes
from tests.support import probes
from tests.support.nets import VOCAB, WIDTH, Stack
from tests.support.oracle import assert_same, module_case, read_outcome
from tests.support.ranks import run_program

BOTH = "recompute=selective memory.loss_chunk=5"
"""Twelve positions leave a last chunk of two."""


def head_of(compiled):
    graph = compiled.lowered.program.graph
    return graph.block_of(graph.calls[-1])


@pytest.mark.parametrize(
    "name, layout",
    [
        ("gpt2", "pp=2 schedule=zero_bubble attention=math"),
        ("llama", "dp=2 zero=3"),
        ("bloom", "tp=2 sequence=true schedule=zero_bubble train.seq_len=11"),
    ],
)
def test_matches_the_plain_model(family, out, name, layout):
    family(name).check(out, BOTH, layout)


def test_no_rank_makes_logits_for_all_positions(family, out):
    """A tied, soft-capped head, whose prime vocabulary is padded."""
    case = family("gemma2")
    compiled = case.compile(out, BOTH, "tp=2")
    for shapes in run_program(out, around=probes.shapes_made):
        logits = {shape[:-1] for shape in shapes if shape[-1:] == (51,)}
        assert {(2, 5), (2, 2)} <= logits and logits.isdisjoint({(2, 12), (24,)})
    assert_same(read_outcome(out), case.reference(compiled.config), case.module)
    assert logits_bytes(compiled.lowered.history["recompute"]) == 4 * 2 * 12 * 51
    for region in head_of(compiled).phases.values():
        assert COLLECTIVES.isdisjoint(op.kind for op in loop_in(region).ops)


@pytest.mark.parametrize("attention", ["fused", "math"])
def test_selective_replays_dropout_to_the_bit(family, tmp_path, attention):
    case = family("gpt2", **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.1))
    for mode in ("none", "selective"):
        case.compile(tmp_path / mode, f"recompute={mode} attention={attention} train.steps=1")
        run_program(tmp_path / mode)
    kept, repeated = (read_outcome(tmp_path / mode).weights for mode in ("none", "selective"))
    assert all(torch.equal(kept[name], repeated[name]) for name in kept)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits_the_sums_over_chunks_lose_nothing(net, tmp_path, precision):
    case, outcomes = net("Stack"), []
    for n, layout in enumerate([BOTH, "memory.loss_chunk=0"]):
        case.compile(tmp_path / str(n), layout, f"train.precision={precision} train.steps=1")
        run_program(tmp_path / str(n))
        outcomes.append(read_outcome(tmp_path / str(n)))
    assert_same(*outcomes, case.module)


class Tailed(Stack):
    """Many ways from the last layer to the logits."""

    def __init__(self, tail):
        super().__init__(depth=1)
        self.tail = tail
        self.wide = nn.Linear(WIDTH, VOCAB + 3)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, ids):
        return getattr(self, self.tail)(self.layers[0](self.embed(ids)))

    def flattened(self, x):
        logits = self.wide(x.flatten(0, 1))[:, :VOCAB].float() * self.scale
        return logits.unflatten(0, x.shape[:2])

    def normalized(self, x):
        logits = x @ F.normalize(self.head.weight).T
        return (logits / logits.square().mean(-1, keepdim=True).sqrt()).log_softmax(-1)

    def biased(self, x):
        return self.head(x) * self.scale

    def running(self, x):
        return self.head(x).cumsum(1)

    def centered(self, x):
        logits = self.head(x)
        return logits - logits.mean(1, keepdim=True)

    def dropped(self, x):
        return F.dropout(self.head(x))


def tailed(folder, tail):
    model = {"module": {"_target_": f"{__name__}.Tailed", "tail": tail}}
    return module_case(folder, Tailed(tail), model)


@pytest.mark.parametrize(
    "tail, layout, strategy",
    [
        ("flattened", "dp=1", None),
        ("normalized", "dp=1", None),
        ("biased", "tp=2 sequence=true", "recompute head"),
    ],
)
def test_any_tail_that_treats_positions_alike(tmp_path, out, tail, layout, strategy):
    compiled = tailed(tmp_path, tail).check(out, "memory.loss_chunk=5", layout, strategy=strategy)
    assert can_chunk(compiled.lowered.history["recompute"])
    for region in head_of(compiled).phases.values():
        whole = [x for x in region.defined() if x.type.numel >= 2 * 12 * (VOCAB // 2)]
        assert all(x.shape[0] != 2 * 12 and x.shape[:2] != (2, 12) for x in whole)


@pytest.mark.parametrize(
    "tail, reason",
    [
        ("running", "`cumsum` at .*test_recompute.py.* mixes positions"),
        ("centered", "`mean` .* mixes positions"),
        ("dropped", "`native_dropout` .* draws random numbers"),
    ],
)
def test_any_other_tail_is_refused_a_chunk_size(tmp_path, out, tail, reason):
    case = tailed(tmp_path, tail)
    with pytest.raises(UserError, match=reason) as refusal:
        case.compile(out, "memory.loss_chunk=5")
    assert refusal.value.key == "memory.loss_chunk"
    assert not can_chunk(case.compile(out).lowered.history["recompute"])


def test_the_code_does_not_grow_with_the_number_of_chunks(net, tmp_path):
    def lines(positions):
        net("Stack").compile(tmp_path / str(positions), f"memory.loss_chunk={positions}")
        source = (tmp_path / str(positions) / "blocks.py").read_text()
        return source.count("\n") - source.count(" del ")

    assert lines(12) < lines(6) == lines(1)
