"""Meeting a budget, and saying how where the settings cannot."""

import re

import pytest

from shardwright.compiler import compile_program, machine
from shardwright.ir.diagnostics import UserError
from shardwright.ir.program import BucketOp
from shardwright.ir.unroll import unroll
from tests.support.oracle import overrides

LLAMA = {"spec": "llama", "args": {"layers": 8, "hidden": 64, "heads": 4, "ffn": 128, "vocab": 512}}


@pytest.fixture
def compiled(out):
    def make(*settings, **more):
        conf = {"model": LLAMA, "train": {"seq_len": 256, "global_batch": 8}, "out": str(out)}
        return compile_program(conf | more, overrides(out, *settings))

    return make


def peaks(program):
    return [stage["peak_bytes"] for stage in program.manifest["stages"]]


def count(compiled, action):
    program = compiled.lowered.program
    flat = (item for stage in program.stages for item in unroll(program, stage))
    return sum(isinstance(item, BucketOp) and item.action == action for item in flat)


def test_auto_recomputes_nothing_that_fits(compiled):
    strategy = compiled(f"recompute=auto budget={max(peaks(compiled()))}").lowered.strategy
    assert (strategy.recompute, strategy.selective, strategy.loss_chunk) == ((), (), None)


def test_auto_finds_the_least_for_each_stage(compiled, out):
    layout = "pp=2 loss_chunk=0"
    selective = peaks(compiled(layout, "recompute=selective"))
    budget = int(0.9 * selective[0])
    assert selective[1] < budget
    found = compiled(layout, f"recompute=auto budget={budget}")
    whole = found.lowered.strategy.recompute
    assert max(peaks(found)) <= budget
    assert whole and set(whole) < set(found.manifest["stages"][0]["calls"])

    fewer = [f"recompute {layer}" for layer in whole[:-1]]
    out.with_suffix(".sw").write_text(
        "\n".join(["strategy {", "recompute * selectively", *fewer, "}"])
    )
    assert peaks(compiled(layout, strategy=str(out.with_suffix(".sw"))))[0] > budget


def test_auto_gives_the_same_answer_and_records_its_choice(family, tmp_path):
    case, layout = family("gpt2"), "dp=2 zero=3 pp=2"
    budget = int(0.85 * max(peaks(case.compile(tmp_path / "plain", layout))))
    first = case.check(tmp_path / "first", layout, f"recompute=auto budget={budget}")
    assert first.lowered.strategy.selective
    again = [f"strategy={first.out / 'strategy.sw'}", f"out={tmp_path / 'again'}"]
    second = compile_program(first.out / "config.yaml", again)
    for name in ("blocks.py", "stages/stage_0.py", "stages/stage_1.py", "strategy.sw"):
        assert (first.out / name).read_text() == (second.out / name).read_text()


def test_spare_memory_buys_fewer_collectives(compiled):
    layout = "dp=2 zero=3 train.seq_len=8"
    lean, once = compiled(layout), compiled("dp=2 zero=1 train.seq_len=8")
    (low,), (high,) = peaks(lean), peaks(once)
    gathers, reductions = [], []
    for budget in (low, (3 * low + high) // 4, (low + 3 * high) // 4, high):
        program = compiled(layout, f"budget={budget}")
        assert peaks(program)[0] <= budget
        gathers.append(count(program, "start_all_gather"))
        reductions.append(count(program, "start_reduce_scatter"))
    assert count(lean, "start_all_gather") >= gathers[0] > gathers[1] > gathers[2] == gathers[3]
    assert reductions[1] > reductions[2] > reductions[3] == count(once, "start_reduce_scatter")


@pytest.mark.parametrize("share", [0.9, 0.4, 0.1])
def test_the_settings_that_the_error_names_do_fit(compiled, share):
    layout = "dp=2 pp=2 schedule=gpipe"
    needed = peaks(compiled(layout))
    budget = f"budget={int(share * max(needed))}"
    with pytest.raises(
        UserError, match=f"stage {needed.index(max(needed))} needs .* above"
    ) as error:
        compiled(layout, budget)
    remedies = suggestions(error.value)
    assert remedies
    for remedy in remedies:
        assert max(peaks(compiled(layout, budget, remedy))) <= share * max(needed)


def test_a_budget_out_of_reach_says_so(compiled, out):
    with pytest.raises(UserError, match="stage 0 needs") as error:
        compiled("budget=20kB")
    assert "go no lower than" in error.value.help
    assert not out.exists()


def test_a_nodes_ranks_share_the_host_budget(compiled):
    layout = "dp=4 optimizer=cpu"
    each = compiled(layout).manifest["stages"][0]["host_bytes"]
    compiled(layout, f"memory.host_budget={2 * each} cluster.devices_per_node=2")
    with pytest.raises(UserError, match=r"above `memory\.host_budget`") as error:
        compiled(layout, f"memory.host_budget={2 * each}")
    assert "memory.offload.optimizer=nvme memory.offload.path=" in error.value.help


def test_a_plan_above_the_devices_memory_is_written_but_does_not_fit(compiled):
    assert compiled().manifest["fits"]
    assert not compiled("cluster.device_memory=1MB").manifest["fits"]


def suggestions(error):
    return re.findall(r"^ +(\w+\.\S+=[^(\n]*)", error.help, re.MULTILINE)


def test_a_suggestion_means_what_its_override_does(compiled, out):
    """`parallel.zero=1` on the command line also takes stage 3 from the layers."""
    text = "strategy {\nshard * over dp zero 0\nshard model.layers.* over dp zero 3\n}"
    out.with_suffix(".sw").write_text(text)
    layout, strategy = "dp=8 train.seq_len=8", str(out.with_suffix(".sw"))
    budget = int(0.99 * peaks(compiled(layout, strategy=strategy))[0])
    with pytest.raises(UserError) as error:
        compiled(layout, f"budget={budget}", strategy=strategy)
    assert suggestions(error.value)
    for remedy in suggestions(error.value):
        compiled(layout, f"budget={budget}", remedy, strategy=strategy)


def test_a_chunked_loss_is_suggested_under_full_recompute(compiled):
    layout = "recompute=full model.args.vocab=4096"
    with pytest.raises(UserError) as error:
        compiled(layout, f"budget={peaks(compiled(layout))[0] - 1}")
    assert suggestions(error.value)[0].startswith("memory.loss_chunk=")


def test_auto_leaves_headroom_on_a_device_and_spends_none(compiled):
    layout = "dp=2 zero=3 recompute=auto"
    (plain,) = peaks(compiled("dp=2 zero=3"))
    assert peaks(compiled(layout, f"cluster.device_memory={plain}"))[0] <= 0.9 * plain
    assert peaks(compiled(layout, f"cluster.device_memory={2 * plain}")) == [plain]


def test_spare_memory_never_buys_more_collectives(compiled):
    layout = "dp=2 zero=3 precision=bf16"
    lean = compiled(layout)
    spent = compiled(layout, f"budget={int(1.02 * peaks(lean)[0])}")
    assert count(spent, "start_all_gather") < count(lean, "start_all_gather")
    assert count(spent, "start_reduce_scatter") <= count(lean, "start_reduce_scatter")


def test_a_cpu_run_does_not_fit_by_offloading_to_the_same_memory(compiled, monkeypatch):
    layout = "dp=2 optimizer=cpu cluster.device=cpu"
    resident = compiled(layout).manifest["stages"][0]["resident_bytes"]
    for memory, fits in ((2 * resident, True), (2 * resident - 1, False)):
        monkeypatch.setattr(machine, "host_memory", lambda memory=memory: memory)
        assert compiled(layout).manifest["fits"] is fits
