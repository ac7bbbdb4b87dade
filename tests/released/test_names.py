"""Code that was written against release 0.1.0 works as it did."""

import torch

from shardwright.backends.runtime.boxes import whole_box
from shardwright.backends.runtime.checkpoint import CheckpointReader, find_checkpoint
from shardwright.backends.runtime.storage import Piece
from shardwright.compiler.dsl import build_model
from shardwright.ir.program import BucketOp, Compute, target, touched, unroll
from shardwright.ir.text import parse_ir
from shardwright.passes.recompute import Recompute
from tests.ir.programs import data_parallel
from tests.released import RELEASE


def test_a_program_unrolls_through_its_own_module():
    program = parse_ir(data_parallel(3))
    graph, (stage,) = program.graph, program.stages
    assert Compute("backward", 0, 1) in unroll(program, stage)
    assert touched(graph, graph.calls[0], "start_all_gather", "forward") == {"a.scale"}
    places = {0: stage.bucket("a"), 1: None, "idle": stage.bucket("idle")}
    for place, bucket in places.items():
        assert target(graph, stage, "forward", BucketOp("start_all_gather", place), 0) == bucket


def test_a_pass_takes_its_options_in_the_same_order():
    assert Recompute("full", True, {}) == Recompute(modules="full", gathers=True)


def test_a_checkpoint_is_read_into_plain_tensors():
    reader = CheckpointReader(find_checkpoint(RELEASE / "run"))
    flat = torch.zeros(64)
    reader.read_into([Piece("mix.weight", (8, 8), [whole_box((8, 8))], flat)])
    assert flat.any()
    assert torch.equal(flat.view(8, 8), reader.read("mix.weight"))


def test_newer_keywords_still_name_layers(tmp_path):
    words = ["keep", "whole", "up", "prefetch", "loss", "within", "selectively", "standalone"]
    layers = "".join(f"{word} = Linear(4, 4)\n" for word in words)
    (tmp_path / "net.sw").write_text(
        f"model Net() {{\ntokens = Embedding(4, 4)\n{layers}"
        f"forward(ids) {{ return {'('.join(words)}(tokens(ids){')' * len(words)} }}\n}}"
    )
    model = build_model(str(tmp_path / "net.sw"), {})
    assert [name for name, _ in model.named_children()] == ["tokens", *words]
