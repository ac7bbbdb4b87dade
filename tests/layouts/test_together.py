"""Experts, context parallelism and Muon, with each other."""

import pytest

from shardwright.compiler.check.dry import dry_run
from shardwright.ir import muon
from tests.experts.support import mixture_case
from tests.muon.support import MUON, Replay
from tests.support.oracle import MASKED
from tests.support.thorough import thorough

BALANCED = "balance_loss=0.5"


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", "dp=2 ep=2 cp=2 zero=3 recompute=full"),
        thorough("mixtral", "cp=2 tp=2 sequence=true zero=1"),
        thorough("mixtral", "dp=2 ep=2 cp=2 tp=2 pp=2 sequence=true zero=2 schedule=zbv"),
        thorough("glm4_moe", "dp=4 ep=2 cp=2 zero=2 zero_group=4 monitor.drift_every=1"),
        thorough("qwen2_moe", "dp=4 ep=2 cp=2 zero=3 zero_group=2 optimizer=cpu loss_chunk=3"),
    ],
)
def test_a_samples_choices_are_counted_across_cp(tmp_path, out, family, layout):
    layers = 4 if "pp" in layout else 2
    mixture_case(tmp_path, family, num_hidden_layers=layers).check(out, layout, BALANCED)
    assert dry_run(out) is None


@pytest.mark.thorough
def test_masked_documents_are_balanced_across_cp(tmp_path, out):
    case = mixture_case(tmp_path, "mixtral").as_documents(tmp_path)
    case.check(out, MASKED, BALANCED, "dp=2 ep=2 cp=2")


@pytest.mark.parametrize(
    ("experts", "layout"),
    [
        (3, "dp=2 ep=2 cp=2 zero=1"),  # One rank's stack is padded.
        thorough(4, "dp=2 ep=2"),
        thorough(4, "dp=4 ep=2 tp=2 zero=3"),
        thorough(4, "dp=4 ep=2 cp=2 zero=2 zero_group=4"),
        thorough(4, "dp=4 ep=2 cp=2 pp=2"),
    ],
)
def test_muon_steps_each_expert_as_a_matrix(tmp_path, out, monkeypatch, experts, layout):
    monkeypatch.setattr(muon, "SMALL_LOT", 1)
    case = mixture_case(tmp_path, "mixtral", num_local_experts=experts)
    case.compile(out, MUON, layout)
    replay = Replay(case.module, out)
    assert "model.layers.0.mlp.experts.down_proj" in replay.by_muon
    replay.follow(out)
    assert dry_run(out) is None
