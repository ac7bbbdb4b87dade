"""Checkpoints share one file of frozen weights, and outlast damage to it."""

import errno
import json
import os
import shutil

import pytest
import torch

from shardwright.compiler.export import export
from shardwright.ir.diagnostics import UserError
from tests.checkpoints.support import assert_identical, flip, record, stored, wrap_after_step
from tests.checkpoints.test_compiled import ADAMW
from tests.lora.support import adapted, assert_exact, assert_trained_as_peft
from tests.runtime.test_run import refusal, saved
from tests.support.oracle import read_outcome
from tests.support.ranks import run_program
from tests.support.thorough import thorough

FILE = "frozen_0_0.distcp"
DAMAGE = {
    "changed": lambda file: flip(file, 700),
    "cut": lambda file: os.truncate(file, 700),
    "missing": os.unlink,
}


@pytest.fixture(scope="module")
def case(net):
    return net("FrozenBottom")


@pytest.fixture(scope="module")
def program(case, tmp_path_factory):
    """Its own run is unbroken. It computes in 16 bits, so its memory lacks the exact weights."""
    out = tmp_path_factory.mktemp("frozen") / "out"
    case.compile(out, "precision=bf16 checkpoint.every=1")
    run_program(out)
    return out


@pytest.fixture
def run(program, tmp_path):
    """Two steps of that run, moved to another folder."""
    run_program(program, "--run-dir", tmp_path / "first", "--stop-after", 2)
    return (tmp_path / "first").rename(tmp_path / "run")


def test_each_stands_alone_through_pruning_another_layout_and_a_move(case, out, tmp_path):
    case.compile(out, "dp=2 zero=3 precision=bf16 checkpoint.every=1")
    run_program(out, "--stop-after", "2")
    case.compile(out, "precision=bf16 checkpoint.keep=2")
    run_program(out, "model.weights=/nowhere")
    last = out / "run" / "checkpoints" / "step-3"
    assert sorted(os.listdir(last.parent)) == ["step-2", "step-3"]
    assert [file.stat().st_nlink for file in last.glob("frozen*")] == [2, 2]

    moved = shutil.copytree(last, tmp_path / "elsewhere")
    shutil.rmtree(out / "run")
    run_program(out, f"checkpoint.load={moved}", "model.weights=/nowhere")
    shutil.rmtree(moved)
    assert_exact(stored(out / "run"), case)


def test_a_file_system_without_hard_links_gets_copies(program, run):
    def without_links(train):
        def refuse(*paths):
            raise OSError(errno.EPERM, "no links")

        os.link = refuse
        train()

    run_program(program, "--run-dir", run, "checkpoint.keep=1", around=without_links)
    assert [file.stat().st_nlink for file in run.rglob("frozen*")] == [1]
    assert_identical(stored(run), stored(program / "run"))


@pytest.mark.parametrize("damage", ["changed", thorough("cut"), "missing"])
def test_a_start_rebuilds_the_file(program, run, tmp_path, capsys, damage):
    for file in list(run.rglob(FILE))[: 2 if damage == "missing" else 1]:
        DAMAGE[damage](file)
    with pytest.raises(UserError, match=FILE) as error:
        export(run, tmp_path / "export")
    assert "start train.py on that run" in error.value.help
    assert "model.weights" in refusal(program, "--run-dir", run, "model.weights=/nowhere")
    assert saved(run) == ["step-1", "step-2"]

    run_program(program, "--run-dir", run)
    assert "has been rebuilt" in capsys.readouterr().out
    assert_identical(stored(run), stored(program / "run"))


def test_other_weights_do_not_pass_for_the_lost_ones(case, program, run):
    flip(run / "checkpoints" / "step-2" / FILE, 700)
    other = case.module.state_dict()
    torch.save({name: 2 * each for name, each in other.items()}, run / "other.pt")
    assert FILE in refusal(program, "--run-dir", run, f"model.weights={run / 'other.pt'}")


def damaging(run, damage):
    def around(train):
        def after_step(original, keeper, loss):
            if keeper._state.step == 3 and os.environ["RANK"] == "0":
                keeper._pending and keeper._pending._published.result()
                damage(run / "checkpoints" / ".frozen" / FILE)
            original(keeper, loss)

        wrap_after_step(after_step)
        train()

    return around


@pytest.mark.parametrize(
    ("damage", "settings"),
    [
        ("changed", "checkpoint.background=true"),
        ("missing", "checkpoint.background=false model.weights=/nowhere"),
    ],
)
def test_a_save_rebuilds_the_file(program, run, capsys, damage, settings):
    run_program(program, "--run-dir", run, *settings.split(), around=damaging(run, DAMAGE[damage]))
    assert "have been rebuilt" in capsys.readouterr().out
    for step in (2, 3):
        assert_identical(stored(run, step), stored(program / "run", step))


def test_with_no_other_source_a_save_takes_the_weights_from_memory(case, out, capsys):
    case.compile(out, "dp=2 zero=3 checkpoint.every=1")
    run_program(out, "--stop-after", 1)
    run_program(out, "model.weights=/nowhere", around=damaging(out / "run", DAMAGE["cut"]))
    assert capsys.readouterr().out.count("written again from memory") == 1
    assert_exact(stored(out / "run", 3), case)


@pytest.mark.thorough
def test_a_base_from_another_run_is_rebuilt_from_its_export(net, out, tmp_path):
    full, case = tmp_path / "full", net("Stack")
    case.compile(full)
    run_program(full)
    adapted(case).compile(out, "dp=2 zero=3", f"checkpoint.init_from={full}")
    run_program(out)
    expected = stored(out / "run")
    (out / "run" / "checkpoints" / "step-3" / FILE).unlink()
    assert FILE in refusal(out)
    export(full, tmp_path / "base")
    run_program(out, f"model.weights={tmp_path / 'base'}")
    assert_identical(stored(out / "run"), expected)


@pytest.mark.thorough
def test_padded_fresh_and_narrowed_weights_are_rebuilt_in_another_layout(family, out):
    case = family("gpt2")
    settings = "model.pretrained=false model.lora.rank=2"
    case.compile(out, settings, "tp=3 dp=2 zero=3")
    run_program(out, "--stop-after", 1)
    expected = stored(out / "run")
    for file in out.glob("run/checkpoints/*/frozen*"):
        file.unlink()
    case.compile(out, settings, "pp=2")
    run_program(out)
    assert_identical(stored(out / "run", 1), expected)


@pytest.mark.parametrize(
    "layouts",
    [
        ["tp=2", "pp=2", ""],
        thorough(["dp=2 tp=2 zero=3", "pp=3 params=cpu", "cp=2 zero=1 optimizer=nvme"]),
    ],
)
def test_adapters_go_on_in_other_layouts(net, family, tmp_path, layouts):
    case = adapted(family("llama") if layouts[-1] else net("Stack"))
    for step, layout in enumerate(layouts, start=1):
        compiled = case.compile(tmp_path / str(step), layout, ADAMW)
        run_program(compiled.out, "--run-dir", tmp_path / "run", "--stop-after", step)
    assert_trained_as_peft(case, compiled, read_outcome(tmp_path))
    moments = [name for name in stored(tmp_path / "run") if name.startswith("optimizer/")]
    assert moments and all(".lora_" in name for name in moments)
    assert record(tmp_path / "run", 3)["version"] == 3


def test_without_adapters_the_format_is_still_the_released_one(program):
    assert record(program / "run", 3)["version"] == 2


@pytest.mark.thorough
def test_adapters_go_on_or_start_another_run_only_at_their_own_scale(net, out, tmp_path):
    run_program(adapted(net("Stack")).compile(tmp_path / "first").out, "--stop-after", 1)
    adapted(net("Stack"), alpha=6).compile(out, f"checkpoint.init_from={tmp_path / 'first'}")
    assert "are scaled by 4, not 2" in refusal(out)
    adapted(net("Stack"), alpha=6).compile(out)
    assert "are scaled by 4, not 2" in refusal(out, "--run-dir", tmp_path / "first/run")


@pytest.mark.thorough
def test_weights_given_at_the_first_launch_alone_are_another_base(family, out, tmp_path):
    case = adapted(family("llama"))
    case.compile(out)
    for run, first in (("own", []), ("other", [f"model.weights={case.folder / 'hf'}"])):
        run_program(out, "--run-dir", tmp_path / run, "--stop-after", 1, *first)
        run_program(out, "--run-dir", tmp_path / run)
        export(tmp_path / run, tmp_path / f"{run}-adapter", only="adapter")
        config = json.loads((tmp_path / f"{run}-adapter/adapter_config.json").read_text())
        assert config["base_model_name_or_path"] == (None if first else case.model["hf"])
