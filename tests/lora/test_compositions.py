"""Adapters beside each other feature."""

import numpy as np
import peft
import pytest
import torch

from shardwright.compiler import cli
from shardwright.compiler.check.dry import dry_run
from shardwright.compiler.export import export
from shardwright.ir.diagnostics import UserError
from tests.experts.support import mixture_case
from tests.lora.support import adapted, check_against_peft, logits_of, peft_twin, train_twin
from tests.muon.support import MUON, Replay
from tests.support.oracle import read_outcome
from tests.support.ranks import run_program
from tests.support.thorough import thorough
from tests.tasks.support import task_case

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings)")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", "cp=2"),
        ("llama", "cp=2 tp=2 dp=2 zero=3 sequence=true"),
        ("llama", "dp=2 zero=3 optimizer=nvme params=nvme activations=cpu"),
        ("llama", "dp=4 zero=3 zero_group=2 recompute=selective loss_chunk=8"),
        ("llama", "pp=2 schedule=zbv recompute=full dp=2 zero=2"),
        ("llama", "pp=2 schedule=interleaved tp=3 z_loss=0.01 debug.detect_nan=true"),
        ("phi3", "tp=2 sequence=true debug.watch=[*.mlp] train.grad_clip=0.01"),
        ("gpt2", "pp=2 tp=2 dp=2 zero=3 schedule=zero_bubble"),
        ("gpt2", "cp=2 pp=2 zero=1 params=cpu"),
        ("qwen3", "tp=2 loss_chunk=5 recompute=selective dp=2 zero=2 optimizer=cpu"),
        ("opt", "tp=3 sequence=true loss_chunk=5"),
        ("llama", "tp=4 schedule=zbv pp=2"),
        ("bloom", "tp=2 cp=2"),
    ],
)
def test_layouts(family, out, name, layout):
    check_against_peft(adapted(family(name), targets=["*"]), out, layout)
    assert dry_run(out) is None


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble", "zbv", "interleaved"])
def test_a_frozen_first_stage_under_each_schedule(family, out, schedule):
    case = adapted(family("llama"), targets=["layers.3"])
    check_against_peft(case, out, f"pp=2 dp=2 zero=3 recompute=full schedule={schedule}")


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_stay_near_peft_and_layouts_agree(family, out, checked, precision):
    case = adapted(family("llama"))
    layout = f"dp=2 tp=2 zero=3 precision={precision}"
    scale = ["train.loss_scale.initial=256"] * (precision == "fp16")
    _, expected = train_twin(case, case.compile(out, layout, *scale))
    run_program(out)
    ours, rounding = read_outcome(out), torch.finfo(torch.bfloat16).eps
    np.testing.assert_allclose(ours.losses, expected.losses, rtol=rounding)
    np.testing.assert_allclose(ours.grad_norms, expected.grad_norms, rtol=rounding)
    assert checked(out).fault is None


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mixtral", "dp=2 ep=2 balance_loss=0.5"),
        thorough("mixtral", "dp=2 ep=2 tp=2 pp=2 zero=3 schedule=zero_bubble balance_loss=0.5"),
        thorough("qwen2_moe", "dp=4 ep=2 zero=2 recompute=full balance_loss=0.5"),
        thorough("gpt_oss", "dp=2 ep=2 zero=3 params=cpu"),
    ],
)
def test_frozen_experts_and_routers_pass_the_gradient_on(mixture, out, tmp_path, name, layout):
    case = adapted(mixture(name))
    _, twin = check_against_peft(case, out, layout)
    export(out, tmp_path / "adapter", only="adapter")
    base = type(case.module).from_pretrained(case.model["hf"], experts_implementation="eager")
    opened = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(logits_of(opened), logits_of(twin))


@pytest.mark.thorough
@pytest.mark.parametrize("frozen", ["mlp.gate", "mlp.experts"])
def test_frozen_routers_or_experts_in_a_trained_model(tmp_path, out, frozen):
    case = mixture_case(tmp_path, "mixtral")
    for layer in case.module.model.layers:
        layer.get_submodule(frozen).requires_grad_(False)
    case.check(out, f"dp=2 ep=2 zero=2 balance_loss=0.5 model.freeze=[{frozen}]")


@pytest.mark.parametrize("pattern", ["*.experts", "down_proj"])
def test_a_pattern_that_names_experts_is_refused(mixture, out, pattern):
    with pytest.raises(UserError, match="names experts, which cannot have adapters"):
        adapted(mixture("qwen3_moe"), targets=["q_proj", pattern]).compile(out)


def test_a_balance_loss_that_reaches_nothing_trained_is_refused(mixture, out):
    with pytest.raises(UserError, match="balance loss reaches no trained"):
        adapted(mixture("mixtral"), targets=["lm_head"]).compile(out, "balance_loss=0.5")


@pytest.mark.thorough
def test_muon_steps_the_adapters_as_torch_does(family, out):
    case = adapted(family("llama"))
    case.compile(out, MUON, "dp=2 tp=2 zero=3")
    replay = Replay(with_our_adapters(case, out), out)
    assert len(replay.by_muon) == 4 * 7 * 2 and all("lora_" in name for name in replay.by_muon)
    replay.follow(out)


def with_our_adapters(case, out):
    """Only its parameters are of use."""
    module = peft_twin(case, out)
    for path, layer in list(module.named_modules()):
        if hasattr(layer, "base_layer"):
            plain = layer.base_layer
            plain.lora_A, plain.lora_B = layer.lora_A.default, layer.lora_B.default
            module.set_submodule(path, plain)
    return module


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["t5", "bert"])
def test_other_tasks(tmp_path, out, name):
    case = adapted(task_case(tmp_path, name))
    _, twin = check_against_peft(case, out, "tp=2 pp=2 sequence=true")
    export(out, tmp_path / "adapter", only="adapter")
    export(out, tmp_path / "merged")
    kind, ids = type(case.module), torch.arange(4, 28).view(2, 12)
    opened = peft.PeftModel.from_pretrained(
        kind.from_pretrained(case.model["hf"]), tmp_path / "adapter"
    )
    for model in (opened, kind.from_pretrained(tmp_path / "merged")):
        found, expected = (each.eval()(input_ids=ids, labels=ids).logits for each in (model, twin))
        torch.testing.assert_close(found, expected)


@pytest.mark.thorough
def test_check_plan_and_the_report(family, out, checked, capsys):
    case = adapted(family("llama"), dropout=0.1)
    case.compile(out, "tp=2 pp=2")
    assert checked(out).fault is None
    assert "LoRA of rank 3" in (out / "report.html").read_text()
    assert cli.main(["plan", f"conf={case.folder / 'model.yaml'}", "cluster.devices=4"]) == 0
    assert "dp=" in capsys.readouterr().out
