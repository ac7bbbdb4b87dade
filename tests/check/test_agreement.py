"""Correct programs pass, and the check leaves out no more than it must."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from shardwright.compiler import compile_program
from tests.check import nets
from tests.released import RELEASE
from tests.support.oracle import module_case
from tests.support.ranks import run_program


def agreeing(checked, out, **options):
    report = checked(out, **options)
    assert report.fault is None, f"{report}\n{report.fault}"
    return report


def subjects(report, kind):
    return {each.key.subject for each in report.measurements if each.key.kind == kind}


def test_the_shipped_bloom_splits_its_heads_and_their_slopes(out, checked):
    model = {"spec": "bloom", "args": {"layers": 2, "hidden": 24, "heads": 6}}
    compile_program({"model": model}, ["parallel.tp=2", "train.seq_len=8", f"out={out}"])
    agreeing(checked, out)


ADAMW = "optimizer.name=adamw optimizer.lr=1e-2 optimizer.weight_decay=0.1 train.grad_clip=0.05"


@pytest.mark.parametrize(
    ("name", "changes", "layout"),
    [
        ("llama", {}, f"dp=2 tp=2 zero=3 recompute=full {ADAMW} optimizer.warmup_steps=2"),
        ("llama", {}, "tp=2 pp=2 sequence=true schedule=zero_bubble train.seq_len=11"),
        ("gpt2", {"attn_pdrop": 0.2, "resid_pdrop": 0.2}, "dp=2 pp=2 zero=2 schedule=zbv chunks=2"),
        ("bloom", {}, "pp=2 schedule=interleaved chunks=2 optimizer.momentum=0.9"),
    ],
)
def test_every_boundary_and_parameter_is_compared(family, out, checked, name, changes, layout):
    case = family(name, **changes)
    calls = len(case.compile(out, layout).lowered.program.graph.calls)
    report = agreeing(checked, out)
    assert subjects(report, "output") == set(range(calls - 1))
    assert subjects(report, "input gradient") == set(range(1, calls))
    parameters = {name for name, _ in case.module.named_parameters()}
    assert subjects(report, "gradient") == subjects(report, "update") == parameters
    assert ("Dropout is switched off" in report.heading(2, "cpu")) == bool(changes)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("LongSkips", "pp=2"),
        ("Looped", "dp=2 zero=1"),
        ("ParallelLists", "tp=2"),
        ("PartlyFrozen", f"pp=2 {ADAMW}"),
        ("Einsum", "tp=3"),
        ("Flat", ""),
    ],
)
def test_a_boundary_is_matched_rightly_or_not_at_all(net, out, checked, name, layout, monkeypatch):
    monkeypatch.setattr("shardwright.compiler.check.steps.ANOTHER_VALUE", float("inf"))
    net(name).compile(out, layout)
    agreeing(checked, out)


def own(tmp_path, name):
    model = {"module": {"_target_": f"{nets.__name__}.{name}"}}
    return module_case(tmp_path, getattr(nets, name)(), model)


def test_a_gradient_that_is_truly_zero_is_no_fault_under_adam(tmp_path, out, checked, edited):
    own(tmp_path, "Shifted").compile(out, "tp=2", ADAMW)
    assert "shift` and 1 more is zero" in str(agreeing(checked, out))

    wrong = edited(out, "blocks.py", 'dw["shift"] +=', 'dw["shift"] += 1e-5 +')
    assert checked(wrong).first.key[:2] == ("gradient", "layers.1.shift")


def test_rounding_that_crosses_a_kink_is_no_fault(tmp_path, out, checked, edited):
    case = own(tmp_path, "Kinked")
    weights = {name: tensor.clone() for name, tensor in case.module.state_dict().items()}
    weights["b"][0] = weights["a"][0]  # This feature lies on the kink, in fp64 too.
    save_file(weights, tmp_path / "w.safetensors")
    case.compile(out)
    rounded = edited(out, "blocks.py", 'x * w["a"]', f'x * w["a"] * {1 + torch.finfo().eps}')
    assert "the plain model's own rounding" in str(agreeing(checked, rounded, steps=1))


def test_an_edit_that_only_moves_work_between_calls_passes(net, out, checked, edited):
    net("Stack", depth=1).compile(out)
    moved = """
embed, layer = embedding_forward, layer_forward
embedding_forward = lambda *args: 2 * embed(*args)
layer_forward = lambda w, x: layer(w, x / 2)


def head_forward("""
    report = agreeing(checked, edited(out, "blocks.py", "\ndef head_forward(", moved))
    assert "only through the loss and the gradients: embedding." in str(report)


def test_a_large_step_records_its_first_and_last_micro_batch(net, out, checked, monkeypatch):
    monkeypatch.setattr("shardwright.compiler.check.plan.RECORD_BYTES", 0)
    net("Stack").compile(out)
    samples = {each.key.sample for each in agreeing(checked, out, steps=9).measurements}
    assert samples == {None, (0, 0), (0, 3)}


def test_a_check_starts_from_no_checkpoint_and_saves_none(net, out, checked):
    net("Stack").compile(out, f"checkpoint.init_from={RELEASE / 'run'} checkpoint.keep_every=1")
    agreeing(checked, out)


def test_a_program_that_a_release_compiled_agrees(out, checked):
    shutil.unpack_archive(RELEASE / "program.tar.xz", out, filter="data")
    settings = out / "settings.json"
    settings.write_text(settings.read_text().replace("FOLDER", str(RELEASE)))
    report = agreeing(checked, out)
    assert subjects(report, "update") == {"tokens.weight", "mix.weight", "mix.bias"}


def test_the_settings_of_a_long_run_do_not_disturb_it(net, out, checked, tmp_path):
    """It neither resumes, nor takes a pause for a hang, nor needs Weights & Biases."""
    case = net("Flat")
    case.compile(tmp_path / "earlier", "train.steps=1")
    run_program(tmp_path / "earlier")
    case.compile(
        out,
        f"checkpoint.load={tmp_path}/earlier/run checkpoint.keep_best=true checkpoint.keep_every=1",
        "eval.fraction=0.25 eval.every=1 monitor.wandb=project faults.hang_minutes=0.0001",
        "train.on_nonfinite=rollback train.epochs=1",
    )
    assert {each.step for each in agreeing(checked, out).measurements} == {1, 2}


def test_a_step_with_no_counted_target_agrees(net, out, checked, tmp_path):
    case = net("Flat").as_documents(tmp_path)
    case.counted[: case.global_batch] = False
    case.compile(out, "dp=2 z_loss=0.1")
    agreeing(checked, out)
