"""The ranks of each group, as the compiler counts on them and as the runtime makes them."""

import pytest
import torch

from shardwright.backends.runtime import mesh as runtime
from shardwright.compiler.check.stand_ins import Network
from shardwright.ir.graph import Graph
from shardwright.ir.strategy import Mesh
from shardwright.ir.text import format_ir, parse_ir

MESH = Mesh.of(pp=2, dp=4, cp=2, tp=2, ep=2)


@pytest.fixture(scope="module")
def rank_23():
    """It is at pp=1, dp=1, cp=1 and tp=1."""
    stages = [{"buckets": [], "peers": []}] * 2
    layout = {"mesh": MESH.axes, "ep": MESH.ep, "zero_group": 4, "stages": stages}
    with Network(tuple(range(MESH.world_size)), rank=23).installed():
        return runtime.Mesh(layout, torch.device("meta"))


def test_each_line_has_the_size_and_the_stride_that_the_compiler_assumes(rank_23):
    lines = {name: rank_23[name] for name, _ in MESH.sizes} | {MESH.data_axis: rank_23.data}
    for name, line in lines.items():
        first, stride = 23 - line.index * MESH.stride(name), MESH.stride(name)
        assert line.group == tuple(range(first, first + stride * MESH.size(name), stride))


def test_experts_lie_within_dp_and_zero_within_dp_and_cp(rank_23):
    assert rank_23["ep"].group == (19, 23)
    assert rank_23.experts.all.group == (21, 23, 29, 31)
    assert rank_23.zero_group.group == (17, 19, 21, 23)
    assert rank_23.zero_replicas.group == (23, 31)


def test_the_text_form_keeps_every_axis():
    assert parse_ir(format_ir(Graph({}, {}, (), mesh=MESH))).mesh == MESH
