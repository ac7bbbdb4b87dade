"""ZeRO, recompute, offload and budgets: from keys and statements to a `Strategy`, and back."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from torch import nn

from shardwright.compiler import compile_program
from shardwright.compiler.config import load_configs
from shardwright.compiler.dsl import build_model
from shardwright.compiler.strategy import effective_config, record_strategy, resolve_strategy
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Mesh, Offload, Strategy
from tests.dsl.helpers import EXAMPLE, SMALL_GPT, resolve

AUTO = "memory: {recompute: auto, budget: 1GB}"
EXAMPLE_MODEL = f"model: {{spec: '{EXAMPLE}', args: {{vocab: 11, layers: 2}}}}\n"
STATEMENTS = """
    mesh dp=4
    shard * over dp zero 3 within 2
    keep whole up to 1e4
    prefetch 0
    recompute * selectively
    chunk loss by 1_024
    offload optimizer to nvme
    offload activations to cpu
"""


def resolve_for(module, statements):
    Path("plan.sw").write_text(f"strategy {{ {statements} }}")
    (loaded,) = load_configs({"model": {"module": {"_target_": "nets.Net"}}, "strategy": "plan.sw"})
    return resolve_strategy(loaded, module)


def test_every_key_reaches_the_strategy():
    yaml = """
parallel: {dp: 4, zero: 3, zero_group: 2, keep_whole: 100, prefetch: 2}
memory:
  recompute: selective
  loss_chunk: 64
  budget: 70GiB
  host_budget: 1.5TB
  offload: {optimizer: nvme, params: cpu, path: disk}
train: {precision: fp16, reduce_precision: fp16, loss_scale: {initial: 8, min: 8}}
optimizer: {name: sgd, momentum: 0.9}
cluster: {device: cuda, devices_per_node: 4}
"""
    assert resolve(yaml=yaml) == Strategy(
        mesh=Mesh.of(dp=4),
        cuts=(),
        zero=3,
        zero_group=2,
        keep_whole=100,
        prefetch=2,
        selective="full",
        loss_chunk=64,
        budget=70 * 2**30,
        host_budget=15 * 10**11,
        offload=Offload(optimizer="nvme", params="cpu"),
        precision="fp16",
        reduce_precision="fp16",
        moments=1,
        device="cuda",
        devices_per_node=4,
    )


def test_statements_give_the_config_that_their_keys_would():
    strategy = resolve(STATEMENTS, "memory.offload.path=disk")
    keys = [
        *("parallel.dp=4", "parallel.zero=3", "parallel.zero_group=2", "parallel.prefetch=0"),
        *("parallel.keep_whole=10000", "memory.recompute=selective", "memory.loss_chunk=1024"),
        *("memory.offload.optimizer=nvme", "memory.offload.activations=cpu"),
        "train.global_batch=4",
    ]
    (stated,), (keyed,) = (
        load_configs("run.yaml", ["memory.offload.path=disk", *more]) for more in ([], keys)
    )
    assert effective_config(stated.config, strategy) == keyed.config


@pytest.mark.parametrize(
    ("yaml", "budget"),
    [
        ("memory: {recompute: auto}", 72 * 10**9),
        ("memory: {recompute: auto, budget: 70G}", 70 * 10**9),
        ("memory: {recompute: full}", None),
    ],
)
def test_only_auto_takes_the_devices_memory_as_its_budget(yaml, budget):
    assert resolve(None, "cluster.device_memory=80GB", yaml=yaml).budget == budget


@pytest.mark.parametrize(
    ("statements", "yaml", "override", "fully", "selectively"),
    [
        ("recompute blocks.{1, 0} selectively", "", None, (), ("blocks.0", "blocks.1")),
        ("recompute norm selectively; recompute blocks.0", "", None, ("blocks.0",), ("norm",)),
        ("recompute blocks.0; recompute * selectively", "", None, ("blocks.0",), "full"),
        ("recompute blocks.0", "memory: {recompute: selective}", None, ("blocks.0",), "full"),
        ("recompute blocks.0", "", "selective", (), "full"),
        ("recompute blocks.0; recompute * selectively", "", "selective", ("blocks.0",), "full"),
        ("recompute blocks.0; recompute * selectively", "", "none", (), ()),
        ("recompute * selectively", "", "full", "full", ()),
        ("recompute blocks.0; recompute norm selectively", AUTO, None, ("blocks.0",), ("norm",)),
        ("recompute blocks.0", "memory: {budget: 1GB}", "auto", ("blocks.0",), ()),
        ("recompute *", AUTO, None, "full", ()),
    ],
)
def test_recompute(statements, yaml, override, fully, selectively):
    strategy = resolve(statements, *[f"memory.recompute={override}"] * bool(override), yaml=yaml)
    assert (strategy.recompute, strategy.selective) == (fully, selectively)
    assert strategy.auto_recompute == (yaml == AUTO or override == "auto")


@pytest.mark.parametrize(
    ("statements", "overrides", "zero", "stages"),
    [
        ("shard blocks over dp zero 3", [], 0, {"blocks": 3}),
        ("shard blocks over dp zero 3", ["parallel.zero=1"], 1, {"blocks": 3}),
        ("shard * over dp zero 2; shard norm over dp zero 0", [], 2, {"norm": 0}),
        ("shard * over dp zero 2; shard norm over dp zero 0", ["parallel.zero=2"], 2, {"norm": 0}),
        ("shard * over dp zero 2; shard norm over dp zero 0", ["parallel.zero=3"], 3, {}),
        (
            "shard blocks over dp zero 3; shard blocks.1.up over dp zero 1",
            [],
            0,
            {"blocks": 3, "blocks.1.up": 1},
        ),
        ("shard head over dp zero 3", [], 0, {"tokens": 3, "head": 3}),  # They are tied.
    ],
)
def test_stages_of_modules(statements, overrides, zero, stages):
    strategy = resolve(statements, *overrides)
    assert (strategy.zero, strategy.zero_stages) == (zero, stages)


def test_a_stage_follows_a_chain_of_ties():
    net = nn.ModuleDict({name: nn.Linear(2, 2) for name in "abcd"})
    net.b.bias, net.c.weight = net.a.bias, net.b.weight
    assert resolve_for(net, "shard c over dp zero 3").zero_stages == {"a": 3, "b": 3, "c": 3}


def test_a_parameter_tied_to_the_models_own_has_no_stage_of_its_own():
    net = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    net.table = net.a.weight
    with pytest.raises(UserError, match=r"`a\.weight` cannot have a ZeRO stage of its own"):
        resolve_for(net, "shard a over dp zero 3")


def test_modules_without_parameters_have_no_stage():
    net = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), nn.Linear(2, 2))
    assert resolve_for(net, "shard 0.* over dp zero 3").zero_stages == {"0.0": 3}
    with pytest.raises(UserError, match=r"`0\.1` has no parameters to shard"):
        resolve_for(net, "shard 0.1 over dp zero 3")


@pytest.mark.parametrize(
    ("override", "group", "keep_whole"),
    [
        ("parallel.dp=8", 2, 10),
        ("parallel.dp=2", None, 10),
        ("parallel.dp=1", None, 10),
        ("parallel.zero=1", 2, None),
        ("parallel.zero=0", None, None),
        ("parallel.zero_group=null", None, 10),
    ],
)
def test_the_command_line_switches_off_what_depends_on_it(override, group, keep_whole):
    strategy = resolve("mesh dp=4; shard * over dp zero 3 within 2; keep whole up to 10", override)
    assert (strategy.zero_group, strategy.keep_whole) == (group, keep_whole)


def test_a_modules_stage_is_enough_for_a_group_and_for_keep_whole():
    yaml = "parallel: {dp: 4, zero_group: 2, keep_whole: 10}"
    strategy = resolve("shard blocks over dp zero 2", "parallel.zero=0", yaml=yaml)
    assert (strategy.zero_group, strategy.keep_whole) == (2, 10)


def test_modules_may_be_named_like_keywords():
    words = ["selectively", "within", "keep", "whole", "prefetch", "chunk", "loss", "standalone"]
    layers = "".join(f"{word} = Linear(2, 2)\n" for word in words)
    Path("net.sw").write_text(f"""
        model M {{ {layers} forward(ids) {{ chunk = keep(ids); return within(chunk) }} }}
        strategy {{
          recompute selectively
          recompute loss, selectively selectively
          shard within, standalone over dp zero 1
        }}
    """)
    strategy = resolve(model="model: {spec: net.sw}\n")
    assert (strategy.recompute, strategy.selective) == (("selectively",), ("selectively", "loss"))
    assert strategy.zero_stages == {"within": 1, "standalone": 1}


DECIDED = {"recompute": ("blocks.0", "blocks.1"), "selective": ("norm",), "loss_chunk": 32}
HYBRID = "parallel: {dp: 4, zero: 3, zero_group: 2, keep_whole: 10}"
RECORDED = {
    "keys": (SMALL_GPT, None, HYBRID, [], {"loss_chunk": 32, "zero_stages": {"norm": 1}}),
    "statements": (SMALL_GPT, STATEMENTS, "memory: {offload: {path: disk}}", [], {}),
    "selective": (SMALL_GPT, None, "", ["memory.recompute=selective"], {}),
    "full": (SMALL_GPT, None, "memory: {recompute: full}", [], {}),
    "auto": (SMALL_GPT, None, AUTO, [], DECIDED),
    "auto above a floor": (SMALL_GPT, "recompute blocks.0", AUTO, [], DECIDED),
    "no dp": (SMALL_GPT, None, HYBRID, ["parallel.dp=1"], {}),
    "no zero": (SMALL_GPT, None, HYBRID, ["parallel.zero=0"], {}),
    "a whole loss": (SMALL_GPT, "chunk loss by 0", "", [], {}),
    "the model's block": (EXAMPLE_MODEL, None, AUTO, [], DECIDED),
    "the model's block overruled": (
        EXAMPLE_MODEL,
        None,
        "",
        ["memory.recompute=full", "parallel.tp=1", "memory.offload.optimizer=none"],
        {},
    ),
}


def record(overrides, asked, settled):
    (loaded,) = load_configs("run.yaml", overrides)
    module = build_model(loaded.config.model.spec, loaded.config.model.args)
    return record_strategy(loaded, module, asked=asked, settled=settled), module


@pytest.mark.parametrize("case", RECORDED)
def test_the_recorded_files_ask_for_what_was_settled(case):
    model, statements, yaml, overrides, decisions = RECORDED[case]
    asked = resolve(statements, *overrides, yaml=yaml, model=model)
    settled = replace(asked, **decisions)
    files, module = record(overrides, asked, settled)
    for name, text in files.items():
        Path(name).write_text(text)
    (again,) = load_configs("config.yaml", ["strategy=strategy.sw"])
    assert resolve_strategy(again, module) == settled


def test_what_the_compiler_spelled_out_or_left_alone_is_recorded_as_it_was_asked():
    asked = resolve(yaml="memory: {recompute: selective}")
    settled = replace(asked, selective=("blocks.0", "blocks.1"), loss_chunk=0)
    assert record([], asked, settled)[0] == record([], asked, asked)[0]


def test_a_compiled_folder_records_statements_and_compiles_again():
    def read(out):
        files = [*Path(out).rglob("*.py"), Path(out, "strategy.sw"), Path(out, "manifest.json")]
        return {file.relative_to(out): file.read_text() for file in files}

    Path("run.yaml").write_text(EXAMPLE_MODEL.replace("vocab: 11", "vocab: 256"))
    Path("plan.sw").write_text("strategy { prefetch 2; chunk loss by 4 }")
    overrides = ["strategy=plan.sw", "memory.recompute=selective", "train.seq_len=8"]
    first = compile_program("run.yaml", [*overrides, "out=first"])
    settings = json.loads(Path("first/settings.json").read_text())
    assert settings["parallel"]["prefetch"] == first.manifest["parallel"]["prefetch"] == 2
    assert settings["memory"]["loss_chunk"] == 4
    assert settings["memory"]["offload"]["optimizer"] == "cpu"

    compile_program("first/config.yaml", ["strategy=first/strategy.sw", "out=again"])
    assert read("again") == read("first")
