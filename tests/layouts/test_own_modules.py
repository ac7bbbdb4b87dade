"""Modules that no rule was written for."""

import pytest

NETS = [
    "PartlyFrozen",
    "FrozenBottom",
    "LongSkips",
    "Looped",
    "ParallelLists",
    "Einsum",
    "Fused",
    "Custom",
    "Convolutional",
    "BuiltIn",
]


@pytest.mark.parametrize("name", NETS)
def test_matches_with_every_axis(net, out, name):
    zero = NETS.index(name) % 4
    recompute = "full" if NETS.index(name) % 3 else "none"
    net(name).check(out, f"dp=2 tp=2 pp=2 zero={zero} recompute={recompute}")


@pytest.mark.parametrize("name", ["LongSkips", "Looped"])
def test_values_and_weights_that_span_several_stages(net, out, name):
    net(name).check(out, "dp=2 pp=3 zero=3")


def test_padded_heads_whose_padding_turns_to_nan(net, out):
    net("Einsum", heads=3).check(out, "tp=2")


def test_a_model_without_layers_is_cut_where_told(net, out):
    compiled = net("Flat").check(out, "tp=2 pp=2 recompute=full", strategy="cut before head")
    assert [len(stage["calls"]) for stage in compiled.manifest["stages"]] == [1, 1]


@pytest.mark.parametrize("name", ["Strided", "Complex"])
@pytest.mark.parametrize("layout", ["dp=1", "tp=3 sequence=true train.seq_len=10"])
def test_strides_and_conjugates_are_kept(net, out, name, layout):
    net(name).check(out, layout)


def test_attention_scores_are_not_all_reduced(net, out):
    graph = net("HeadList").check(out, "tp=2").lowered.program.graph
    summed = [op.result.shape for op in graph.blocks["layer"].ops() if op.kind == "all_reduce"]
    assert summed and (2, 12, 12) not in summed


@pytest.mark.parametrize("layout", ["tp=2", "tp=4 sequence=true train.seq_len=5"])
def test_padding_never_reaches_the_gradient_of_a_whole_operand(net, out, layout):
    assert net("Quotients").check(out, layout).lowered.strategy.splits["layers.0.down"] == "row"
