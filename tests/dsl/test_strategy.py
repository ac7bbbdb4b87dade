from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwright.compiler.config import load_configs
from shardwright.compiler.dsl import build_model
from shardwright.compiler.dsl.writer import format_strategy
from shardwright.compiler.strategy import resolve_strategy
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Mesh, Offload, Strategy
from tests.dsl.helpers import EXAMPLE, resolve

EXAMPLE_MODEL = f"model: {{spec: '{EXAMPLE}', args: {{vocab: 11, layers: 2}}}}\n"
KINDS = {"qkv": "column", "up": "column", "proj": "row", "down": "row"}
EXAMPLE_STRATEGY = Strategy(
    mesh=Mesh.of(dp=2, tp=2, pp=2),
    zero=2,
    offload=Offload(optimizer="cpu"),
    micro_batches=2,
    splits={f"blocks.{index}.{name}": kind for index in (0, 1) for name, kind in KINDS.items()},
    cuts=("blocks.1",),
    recompute=("blocks.0", "blocks.1"),
)


def resolve_example(*overrides, statements=None, yaml=""):
    return resolve(statements, *overrides, model=EXAMPLE_MODEL, yaml=yaml)


def test_nothing_said_is_one_device():
    assert resolve() == Strategy(cuts=())


def test_yaml_alone():
    yaml = """
parallel: {dp: 2, tp: 3, pp: 4, zero: 3}
memory: {recompute: full}
train: {micro_batch: 2, global_batch: 20}
backend: {attention: math}
cluster: {devices: 24}
"""
    assert resolve(yaml=yaml) == Strategy(
        mesh=Mesh.of(dp=2, tp=3, pp=4), zero=3, micro_batches=5, recompute="full", attention="math"
    )


def test_the_block_in_the_models_own_file():
    strategy = resolve_example()
    assert strategy == EXAMPLE_STRATEGY
    lines = {what: at.line for what, at in strategy.origins.items()}
    assert lines["split", "blocks.1.down"] == 32
    assert lines["cut", "blocks.1"] == 33
    assert lines["recompute", "blocks.0"] == 36


def test_files_may_repeat_each_other():
    statements = "mesh tp=2; cut before blocks.1; recompute blocks.*; split **.up by column over tp"
    assert resolve_example(statements=statements, yaml="parallel: {zero: 2}") == EXAMPLE_STRATEGY


def test_a_standalone_file_takes_the_place_of_the_models_block():
    strategy = resolve_example(statements="standalone; mesh dp=3")
    assert strategy == Strategy(mesh=Mesh.of(dp=3), cuts=())


def test_two_files_must_list_the_same_modules():
    with pytest.raises(UserError, match="disagree on what to recompute") as raised:
        resolve_example(statements="recompute blocks.0")
    assert [Path(at.file).name for at in raised.value.locations] == ["example.sw", "plan.sw"]


@pytest.mark.parametrize(
    ("override", "changes"),
    [
        ("parallel.tp=1", {"mesh": Mesh.of(dp=2, pp=2), "splits": {}}),
        ("parallel.tp=4", {"mesh": Mesh.of(dp=2, tp=4, pp=2)}),
        ("parallel.pp=1", {"mesh": Mesh.of(dp=2, tp=2), "cuts": (), "micro_batches": 1}),
        ("parallel.pp=2", {}),
        ("parallel.pp=3", {"mesh": Mesh.of(dp=2, tp=2, pp=3), "cuts": None, "micro_batches": 3}),
        ("parallel.zero=0", {"zero": 0}),
        ("memory.recompute=none", {"recompute": ()}),
        ("memory.recompute=full", {"recompute": "full"}),
        ("memory.recompute=selective", {"recompute": (), "selective": "full"}),
        ("memory.offload.optimizer=none", {"offload": Offload()}),
    ],
)
def test_the_command_line_wins(override, changes):
    assert resolve_example(override) == replace(EXAMPLE_STRATEGY, **changes)


def test_the_command_line_settles_a_disagreement():
    assert resolve("mesh dp=2", "parallel.dp=3", yaml="parallel: {dp: 4}").mesh.size("dp") == 3


@pytest.mark.parametrize(("stages", "cuts"), [(2, ("blocks.3",)), (4, None)])
def test_cuts_without_a_mesh_hold_if_they_fit_the_command_line(stages, cuts):
    assert resolve("cut before blocks.3", f"parallel.pp={stages}").cuts == cuts


@pytest.mark.parametrize(
    ("statements", "overrides", "chunks"),
    [
        ("schedule gpipe", [], 1),
        ("schedule zbv", [], 2),
        ("schedule interleaved", [], 2),
        ("schedule interleaved chunks 1", [], 1),
        ("schedule interleaved", ["parallel.chunks=3"], 3),
        ("schedule interleaved chunks 3", ["parallel.schedule=zbv"], 2),
        ("schedule zbv chunks 2", ["parallel.schedule=1f1b"], 1),
    ],
)
def test_chunks_follow_the_schedule(statements, overrides, chunks):
    assert resolve(statements, *overrides).chunks == chunks


@pytest.mark.parametrize(("schedule", "cuts"), [("gpipe", ("blocks.1",)), ("zbv", None)])
def test_cuts_hold_if_they_fit_the_command_lines_schedule(schedule, cuts):
    assert resolve_example(f"parallel.schedule={schedule}").cuts == cuts


def test_the_command_line_turns_sequence_parallelism_off_with_tp():
    assert resolve("mesh tp=2; sequence parallel").sequence
    assert not resolve("mesh tp=2; sequence parallel", "parallel.tp=1").sequence
    assert not resolve(None, "parallel.tp=1", yaml="parallel: {tp: 2, sequence: true}").sequence


def test_statements_add_up():
    strategy = resolve("""
        mesh pp=4
        mesh tp=2
        cut before blocks.1,
                   blocks.2
        cut before norm
        recompute blocks.3, blocks.0   # in any order
        recompute blocks.0
        shard tokens, places, blocks, norm over dp zero 1
    """)
    assert strategy.cuts == ("blocks.1", "blocks.2", "norm")
    assert strategy.recompute == ("blocks.0", "blocks.3")
    assert strategy.zero == 1


def test_replicating_a_module_replicates_its_layers():
    splits = resolve("mesh tp=2; replicate blocks.2").splits
    assert splits == {f"blocks.2.{name}": "none" for name in ("ln1", "ln2", *KINDS)}


@pytest.mark.parametrize("layers", [4, 80])
def test_the_text_does_not_grow_with_depth(layers):
    with torch.device("meta"):
        model = build_model("gpt", {"layers": layers})
    strategy = replace(
        EXAMPLE_STRATEGY,
        mesh=Mesh.of(dp=2, tp=2, pp=3),
        splits={f"blocks.{i}.{name}": kind for i in range(layers) for name, kind in KINDS.items()},
        cuts=("blocks.1", "blocks.3"),
        recompute=tuple(f"blocks.{index}" for index in range(layers - 1)),
    )
    assert format_strategy(strategy, model).splitlines() == [
        "strategy {",
        "  mesh pp=3, dp=2, tp=2",
        "  split blocks.*.{qkv, up} by column over tp",
        "  split blocks.*.{proj, down} by row over tp",
        "  cut before blocks.{1, 3}",
        "  schedule 1f1b",
        "  shard * over dp zero 2",
        f"  recompute blocks.{{0..{layers - 2}}}",
        "  offload optimizer to cpu",
        "  attention fused",
        "}",
    ]


NAMES = ["a", "b", "by", "0", "07", "my head", "*", "**", "{x, y}", 'q"\\', "#;", "é", "\n"]


def containers(children):
    return st.one_of(
        st.lists(children, min_size=1, max_size=4).map(nn.ModuleList),
        st.dictionaries(st.sampled_from(NAMES), children, min_size=1, max_size=3).map(
            nn.ModuleDict
        ),
    )


@st.composite
def models_with_strategies(draw):
    leaves = st.builds(nn.Linear, st.just(1), st.just(1))
    model = draw(containers(st.recursive(leaves, containers, max_leaves=8)))
    paths = [path for path, _ in model.named_modules() if path]
    linears = [path for path in paths if isinstance(model.get_submodule(path), nn.Linear)]
    cuts = draw(st.lists(st.sampled_from(paths), unique=True, max_size=5))
    chunks = draw(st.sampled_from([1, 2])) if len(cuts) % 2 else 1
    schedules = ["1f1b", "gpipe", "zero_bubble"] if chunks == 1 else ["zbv"]
    stages, tp = (len(cuts) + 1) // chunks, draw(st.integers(1, 3))
    kinds = st.sampled_from(["column", "row", "none"])
    modules = st.sets(st.sampled_from(paths)).map(lambda some: tuple(p for p in paths if p in some))
    recompute, selective = (draw(modules | st.just("full")) for _ in range(2))
    dp, zero = draw(st.integers(1, 4)), draw(st.integers(0, 3))
    zero_stages = draw(st.dictionaries(st.sampled_from(paths), st.integers(0, 3), max_size=4))
    highest = max([zero, *zero_stages.values()])
    counts = st.none() | st.integers(0, 10**6)
    return model, Strategy(
        mesh=Mesh.of(dp=dp, tp=tp, pp=stages),
        zero=zero,
        zero_stages=zero_stages,
        zero_group=draw(st.sampled_from([None, 1, 2])) if dp == 4 and highest else None,
        keep_whole=draw(counts) if highest >= 2 else None,
        prefetch=draw(st.integers(0, 2)),
        offload=Offload(*(draw(st.sampled_from(["none", "cpu"])) for _ in range(3))),
        loss_chunk=draw(counts),
        schedule=draw(st.sampled_from([*schedules, "interleaved"])),
        chunks=chunks,
        micro_batches=stages,
        sequence=tp > 1 and draw(st.booleans()),
        attention=draw(st.sampled_from(["fused", "math"])),
        splits=draw(st.dictionaries(st.sampled_from(linears), kinds)) if tp > 1 else {},
        cuts=tuple(cuts),
        recompute=recompute,
        selective=() if recompute == "full" else selective,
    )


def test_formatted_strategies_resolve_to_themselves():
    Path("plan.sw").touch()
    (loaded,) = load_configs({"model": {"module": {"_target_": "nets.Net"}}, "strategy": "plan.sw"})

    @settings(max_examples=150, derandomize=True, database=None, deadline=None)
    @given(models_with_strategies())
    def check(case):
        model, strategy = case
        Path("plan.sw").write_text(format_strategy(strategy, model), encoding="utf-8")
        assert resolve_strategy(loaded, model) == strategy

    check()


def test_a_strategy_file_needs_a_strategy_block():
    Path("plan.sw").write_text("# nothing yet\n")
    with pytest.raises(UserError, match="has no strategy block"):
        resolve(None, "strategy=plan.sw")


def test_a_layer_used_twice_goes_by_the_path_that_was_written():
    Path("net.sw").write_text("""
        model M { step = Linear(4, 4); loop = step * 2; forward(ids) { return loop(ids) } }
        strategy { mesh tp=2, pp=2; split loop.* by row over tp; cut before loop.1 }
    """)
    strategy = resolve(model="model: {spec: net.sw}\n")
    assert (strategy.splits, strategy.cuts) == ({"loop.0": "row", "loop.1": "row"}, ("loop.1",))
