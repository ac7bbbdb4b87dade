"""What the compiler says of ep, with no rank running."""

from dataclasses import replace

import pytest

from shardwright.compiler import plan_layouts
from shardwright.compiler.inspect import list_collectives, list_parameters
from shardwright.ir.builder import rewrite
from shardwright.ir.diagnostics import UserError, VerificationError
from shardwright.ir.program import Bucket
from shardwright.ir.strategy import EXPERT_DP, Mesh
from shardwright.ir.text import format_ir, parse_ir
from shardwright.ir.verify import verify
from shardwright.passes.expert_parallel.buckets import for_experts

ROWS = 2 * 12 * 2 * 16 * 4
"""The bytes that a micro-batch sends: samples, positions, choices, features and fp32."""


@pytest.fixture(scope="module")
def compiled(steered, tmp_path_factory):
    layout = (
        "dp=4 ep=2 zero=1 cluster.fp32_tflops=1 cluster.memory_gb_s=9 cluster.intra_node_gb_s=1"
    )
    return steered().compile(tmp_path_factory.mktemp("ep") / "out", layout)


def test_inspect_and_the_cost_model_know_the_exchanges(compiled):
    program = compiled.lowered.program
    rows = list_collectives(program)
    exchanges = [(row.phase, row.nbytes, row.count) for row in rows if row.axis == "ep"]
    assert exchanges == [
        ("forward", 4 * 8, 2),
        *[("forward", ROWS, 2)] * 2,
        *[("backward", ROWS, 2)] * 2,
    ]
    of_experts = {(row.kind, row.ranks) for row in rows if row.axis == EXPERT_DP}
    assert of_experts == {("all_gather", 2), ("reduce_scatter", 2)}
    (down,) = (row for row in list_parameters(program) if row.names[0].endswith("down_proj"))
    assert (down.type.shape, down.owners) == ((2, 16, 24), 2)
    assert compiled.manifest["predicted"]["exposed_by_axis"]["ep"] > 0
    assert format_ir(parse_ir(format_ir(program))) == format_ir(program)


def test_gradients_return_under_the_experts_weight_gradient(compiled):
    source = (compiled.out / "blocks.py").read_text()
    hidden = source.partition("async_op=True")[2].partition(".wait()")[0]
    assert "experts.add_outer" in hidden


@pytest.mark.parametrize(
    ("lost", "message"),
    [("send_rows", "were not sent to their experts"), ("return_rows", "have not returned")],
)
def test_the_verifier_misses_no_exchange(compiled, lost, message):
    def without(block):
        forward = rewrite(block.forward, lambda b, op: op.args[0] if op.kind == lost else None)
        return replace(block, phases={"forward": forward})

    graph = compiled.lowered.history["dispatch-experts"]
    with pytest.raises(VerificationError, match=message):
        verify(replace(graph, blocks={name: without(b) for name, b in graph.blocks.items()}))


def test_the_verifier_refuses_to_sum_different_experts(compiled):
    program = compiled.lowered.program
    (stage,) = program.stages
    buckets = tuple(replace(bucket, experts=False) for bucket in stage.buckets)
    with pytest.raises(VerificationError, match="summed over the wrong ranks"):
        verify(replace(program, stages=(replace(stage, buckets=buckets),)))


@pytest.mark.parametrize(
    ("dp", "cp", "ep", "group", "owners"),
    [(8, 1, 2, None, 4), (8, 1, 2, 4, 2), (8, 1, 4, 2, 1), (12, 1, 3, 4, 4), (4, 2, 2, 2, 2)],
)
def test_experts_are_sliced_within_a_zero_group(dp, cp, ep, group, owners):
    mesh = Mesh.of(dp=dp, cp=cp, ep=ep)
    bucket = for_experts(Bucket("", (), zero=3, group=group), mesh)
    assert (bucket.group or bucket.holders(mesh), bucket.zero) == (owners, 3 * (owners > 1))


def test_what_cannot_be_dealt_out_is_refused(steered, net, out):
    for case, layout, message in [
        (steered(experts=3, used=3), "dp=4 ep=4", "more than the 3 experts"),
        (steered(peeks=True), "dp=2 ep=2", "`mean` reads all the experts' weights"),
        (net("Sorting"), "dp=2 ep=2", "the model has no experts"),
    ]:
        with pytest.raises(UserError, match=message) as error:
            case.compile(out, layout)
        assert error.value.key == "parallel.ep"


def test_the_planner_deals_out_experts_that_are_dear_to_reduce():
    sizes = {"experts": 4, "used": 4, "hidden": 1024, "width": 4096}
    config = {
        "model": {"module": {"_target_": "tests.dispatch.nets.Steered", **sizes}},
        "train": {"seq_len": 16, "global_batch": 4, "micro_batch": 1},
        "parallel": {"dp": 4, "tp": 1, "pp": 1, "zero": 1},
        "memory": {"recompute": "none"},
    }
    rows = plan_layouts(config, ["cluster=selene"]).rows
    assert [row.settings["parallel.ep"] for row in rows] == [4, 2, 1]
    assert rows[0].overrides == ["parallel.ep=4"]
