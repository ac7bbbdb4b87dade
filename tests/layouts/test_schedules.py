"""Every schedule trains as the plain model does, and is emitted as short, clean loops."""

import ast
import importlib
from unittest import mock

import pytest

from shardwright.compiler import compile_program
from shardwright.ir.diagnostics import UserError
from tests.emit.test_program import assert_passes_ruff
from tests.support import probes
from tests.support.oracle import expand
from tests.support.ranks import run_program

SCHEDULES = ["gpipe", "interleaved", "zero_bubble", "zbv"]

# Between them, the rows of a schedule have every ZeRO stage, recompute and tp.
RUNS = [
    ("gpipe", "gpt2", "dp=2 pp=2 zero=0 recompute=full"),
    ("gpipe", "LongSkips", "dp=2 pp=2 zero=1"),
    ("gpipe", "FrozenBottom", "dp=2 pp=2 zero=2"),
    ("gpipe", "Looped", "dp=2 pp=2 zero=3"),
    ("gpipe", "Fused", "tp=2 pp=2"),
    ("interleaved", "LongSkips", "pp=3 train.global_batch=7 micro_batch=1"),
    ("interleaved", "Fused", "tp=2 pp=1"),
    ("interleaved", "Looped", "dp=2 pp=2 zero=0 chunks=3 train.global_batch=12"),
    ("interleaved", "FrozenBottom", "dp=2 pp=2 zero=1 recompute=full"),
    ("interleaved", "LongSkips", "dp=2 pp=2 zero=2 train.global_batch=4"),
    ("interleaved", "gpt2", "dp=2 pp=2 zero=3 recompute=full"),
    ("zero_bubble", "FrozenBottom", "dp=2 pp=2 zero=0"),
    ("zero_bubble", "gpt2", "dp=2 pp=2 zero=1 recompute=full micro_batch=1"),
    ("zero_bubble", "Looped", "dp=2 pp=2 zero=2"),
    ("zero_bubble", "Einsum", "dp=2 pp=2 zero=3 recompute=full"),
    ("zero_bubble", "llama", "tp=2 pp=1"),
    ("zero_bubble", "LongSkips", "pp=3 train.global_batch=4"),
    ("zbv", "Looped", "dp=2 pp=2 zero=0 recompute=full"),
    ("zbv", "gpt2", "dp=2 pp=2 zero=1 micro_batch=1"),
    ("zbv", "PartlyFrozen", "dp=2 pp=2 zero=2"),
    ("zbv", "gpt2", "dp=2 tp=2 pp=2 zero=3 recompute=full"),
    ("zbv", "llama", "tp=2 pp=2 sequence=true"),
    ("zbv", "LongSkips", "pp=4 train.global_batch=12 micro_batch=1"),
    ("zbv", "Convolutional", "pp=1"),
]


@pytest.mark.parametrize("schedule, name, layout", RUNS)
def test_trains_as_the_plain_model_does(family, net, out, schedule, name, layout):
    case = family(name) if name.islower() else net(name)
    case.check(out, f"schedule={schedule} train.steps=2 {layout}")


def test_weight_gradients_release_all_that_was_saved(net, out):
    def around(train):
        (stage,) = importlib.import_module("stages").STAGES
        with mock.patch.object(stage, "step", autospec=True, side_effect=stage.step) as step:
            train()
        return list(step.call_args.args[0].saved.values())

    net("PartlyFrozen").compile(out, "schedule=zbv")
    assert run_program(out, around=around) == [[{}] * 4]


def compile_llama(out, layout, layers, micro_batches):
    config = {
        "model": {"spec": "llama", "args": {"layers": layers, "hidden": 32, "heads": 4}},
        "train": {"seq_len": 8, "micro_batch": 1, "global_batch": 2 * micro_batches},
    }
    return compile_program(config, [*expand([f"dp=2 zero=3 {layout}"]), f"out={out}"]).out


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_code_is_clean_labelled_and_of_one_length(tmp_path, schedule):
    def sources(layers, micro_batches):
        out = tmp_path / str(layers)
        compile_llama(out, f"pp=4 schedule={schedule}", layers, micro_batches)
        return [path.read_text() for path in sorted(out.glob("stages/stage_*.py"))]

    def statements(source):
        return sum(isinstance(node, ast.stmt) for node in ast.walk(ast.parse(source)))

    small, large = sources(8, 16), sources(16, 64)
    assert list(map(statements, small)) == list(map(statements, large))
    assert_passes_ruff(tmp_path / "8")
    labels = ["Warm-up", "Cool-down", *["Steady state"] * (schedule != "gpipe")]
    assert all(f"# {label}" in small[1] for label in labels)
    assert "def forward" in small[1] and "def forward" not in small[2]


def test_stages_that_share_methods_draw_their_own_masks(family, out):
    compiled = family("gpt2", resid_pdrop=0.5).compile(out, "pp=4 train.steps=1")
    assert [len(stage["calls"]) for stage in compiled.manifest["stages"]] == [2, 1, 1, 2]
    assert "def forward" not in (out / "stages/stage_2.py").read_text()
    masks = run_program(out, around=probes.dropout_masks)
    assert not masks[1][0].equal(masks[2][0])


@pytest.mark.parametrize(
    "layout", ["pp=2 schedule=zbv", "schedule=interleaved chunks=1", "pp=4 schedule=interleaved"]
)
def test_the_written_config_and_strategy_give_the_same_program(net, tmp_path, layout):
    def code(out):
        return {p.relative_to(out): p.read_text() for p in out.rglob("*.py")}

    first = net("Stack").compile(tmp_path / "first", layout, "tp=1 sequence=true").out
    for name, extra in {"config": [], "both": [f"strategy={first / 'strategy.sw'}"]}.items():
        again = compile_program(first / "config.yaml", [*extra, f"out={tmp_path / name}"]).out
        assert code(again) == code(first)


def test_more_chunks_than_the_model_has_parts_are_refused(net, out):
    with pytest.raises(UserError, match="cannot be cut into 12 pipeline chunks"):
        net("Stack").compile(out, "pp=6 schedule=zbv")
