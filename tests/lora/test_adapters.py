"""Adapters train as peft's do, and leave as merged weights or as peft's folder."""

import copy
import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from shardwright.compiler import cli
from shardwright.compiler.dsl import build_model
from shardwright.compiler.export import export
from shardwright.ir.diagnostics import UserError
from shardwright.ir.operators import COLLECTIVES
from tests.lora.support import adapted, check_against_peft, logits_of
from tests.support.nets import Stack
from tests.support.oracle import module_case, read_outcome
from tests.support.ranks import RankFailure, run_program
from tests.support.thorough import thorough


def assert_exports_agree(case, out, twin):
    merged, adapter = out.with_name("merged"), out.with_name("adapter")
    assert cli.main(["export", str(out), str(merged)]) == 0
    assert cli.main(["export", str(out), str(adapter), "--adapter"]) == 0
    expected = logits_of(twin)
    assert not torch.allclose(expected, logits_of(copy.deepcopy(case.module)), atol=1e-4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing.*")
        opened = peft.PeftModel.from_pretrained(copy.deepcopy(case.module), adapter)
    torch.testing.assert_close(logits_of(opened), expected)
    if "hf" in case.model:
        whole, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(
            logits_of(peft.AutoPeftModelForCausalLM.from_pretrained(adapter)), expected
        )
    else:
        whole, weights = copy.deepcopy(case.module), load_file(merged / "model.safetensors")
        assert weights.keys() == dict(whole.named_parameters()).keys()
        whole.load_state_dict(weights, strict=False)
    torch.testing.assert_close(logits_of(whole), expected)


def test_llama_with_three_other_axes(family, out):
    case = adapted(family("llama"))
    layout = "dp=2 tp=2 pp=2 zero=3 sequence=true recompute=full schedule=zero_bubble"
    assert_exports_agree(case, out, check_against_peft(case, out, layout)[1])


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings)")
def test_conv1d_and_a_tied_head_in_padded_shards(family, out):
    case = adapted(family("gpt2"), targets=["c_attn", "*.mlp", "lm_head"])
    assert_exports_agree(case, out, check_against_peft(case, out, "tp=3")[1])


def test_a_dsl_model_with_a_wholly_frozen_stage(tmp_path, out):
    model = {"spec": "gpt", "args": {"layers": 2, "hidden": 16, "heads": 2, "vocab": 101}}
    case = module_case(tmp_path, build_model("gpt", model["args"]), model)
    strategy = "lora blocks.1.{qkv, down} rank 2 alpha 8; cut before blocks.1"
    layout = "pp=2 optimizer=cpu params=cpu"
    _, twin = check_against_peft(case, out, layout, strategy=strategy)
    assert_exports_agree(case, out, twin)


def test_a_module_alone(net, out):
    case = adapted(net("Stack"), targets=["*.up", "head"])
    assert_exports_agree(case, out, check_against_peft(case, out)[1])


@pytest.mark.parametrize(
    ("name", "dropout", "narrow"),
    [("llama", 0, 0), thorough("gpt2", 0, 0), thorough("llama", 0.1, 5)],
)
def test_adapters_follow_their_layers_split_and_share_its_sum(family, out, name, dropout, narrow):
    """After dropout, an adapter beside a split by column sums a gradient as wide as its rank."""

    def splits_and_widths(case):
        lowered = case.compile(out, "tp=2").lowered
        block = next(lowered.program.graph.block_of(c) for c in lowered.program.graph.calls[2:])
        sent = [op.args[0].shape[-1] for op in block.ops() if op.kind in COLLECTIVES]
        return lowered.strategy.splits, sent

    splits, sent = splits_and_widths(family(name))
    with_adapters, also_sent = splits_and_widths(adapted(family(name), dropout=dropout))
    assert splits.items() <= with_adapters.items()
    for path in (path for path in splits if ".1." in path):
        halves = with_adapters[f"{path}.lora_A"], with_adapters[f"{path}.lora_B"]
        assert halves == {"column": ("none", "column"), "row": ("row", "none")}[splits[path]]
    assert sent == [32] * 4 and sorted(also_sent) == [3] * narrow + sent


class Branching(nn.Linear):
    """Two low-rank branches of a user's own."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.a, self.b = nn.Linear(sizes[0], 2, bias=False), nn.Linear(2, sizes[1], bias=False)
        self.c, self.d = nn.Linear(sizes[0], 1, bias=False), nn.Linear(1, sizes[1], bias=False)

    def forward(self, x):
        return super().forward(x) + self.b(self.a(x)) + self.d(0.5 * self.c(x))


class Branched(Stack):
    def __init__(self):
        super().__init__(depth=2)
        for layer in self.layers:
            layer.up, layer.down = Branching(24, 48), Branching(48, 24)


@pytest.mark.parametrize(
    ("layout", "strategy"),
    [
        ("tp=2", None),
        thorough("tp=5 sequence=true", None),
        thorough("tp=2", "split layers.*.down.b by column over tp; replicate layers.*.up.d"),
        thorough("tp=2", "split layers.*.up.a by row over tp; replicate layers.*.down.a"),
    ],
)
def test_a_models_own_branches_beside_trained_layers(tmp_path, out, layout, strategy):
    case = module_case(tmp_path, Branched(), {"module": {"_target_": f"{__name__}.Branched"}})
    case.check(out, layout, strategy=strategy)


def test_adapters_on_a_full_run_merge_onto_its_fp32_weights(net, out, tmp_path):
    full, case = tmp_path / "full", net("Stack")
    case.compile(full)
    run_program(full)
    with pytest.raises(UserError, match="has no adapters"):
        export(full, tmp_path / "adapter", only="adapter")
    adapted(case, targets=["up"]).compile(out, "precision=bf16")
    with pytest.raises(RankFailure, match=r"name it in checkpoint\.init_from"):
        run_program(out, f"checkpoint.load={full}")
    run_program(out, f"checkpoint.init_from={full}", "--stop-after", "1")
    base = read_outcome(full).weights
    (full / "run").rename(full / "gone")
    run_program(out)

    ours = read_outcome(out).weights
    for only in ("base", None):
        export(out, tmp_path / "weights", only=only)
        found = load_file(tmp_path / "weights" / "model.safetensors")
        assert found.keys() == base.keys()
        for name, expected in base.items():
            layer = name.removesuffix(".weight")
            if layer.endswith(".up") and not only:
                change = 4 * ours[f"{layer}.lora_B.weight"] @ ours[f"{layer}.lora_A.weight"]
                assert change.any()
                torch.testing.assert_close(found[name], expected + change, rtol=0, atol=1e-7)
            else:
                assert torch.equal(found[name], expected)


def test_an_adapter_names_no_base_that_the_run_has_changed(family, out, tmp_path):
    adapted(family("llama")).compile(out, "model.config.num_hidden_layers=1 train.steps=1")
    run_program(out)
    export(out, tmp_path / "adapter", only="adapter")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] is None
