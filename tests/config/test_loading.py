import codecs
import dataclasses
import shlex
from pathlib import Path

import hydra
import pytest

from shardwright.compiler.config import Config, load_configs
from shardwright.compiler.config.overrides import format_value
from shardwright.compiler.config.schema import ModelConfig, ParameterGroup
from shardwright.compiler.config.search_path import RECIPES, SHIPPED
from shardwright.ir.diagnostics import UserError

GPT = "model: {spec: gpt}\n"


def load(conf, *overrides):
    [loaded] = load_configs(conf, overrides)
    return loaded


def test_a_model_alone_gets_the_schemas_defaults(write, tmp_path):
    loaded = load(write("configs/tiny.yml", GPT))
    assert loaded.config == Config(model=ModelConfig(spec="gpt"), out=f"{tmp_path}/build/tiny")
    assert (loaded.name, loaded.folder) == ("tiny", tmp_path / "configs")
    assert loaded.source("parallel.dp") == loaded.source("optimizer.name") == "default"
    assert loaded.locate("parallel.dp") is None


def test_every_shipped_file_loads():
    for recipe in RECIPES.glob("*.yaml"):
        assert load(recipe.stem).name == recipe.stem
    options = [path for path in SHIPPED.glob("*/*.yaml") if path.parent != RECIPES]
    assert {path.parent.name for path in options} >= {"model", "optimizer", "parallel", "cluster"}
    for path in options:
        load("demo", f"{path.parent.name}={path.stem}", "cluster.devices=8")


def test_values_know_their_source_and_place(write):
    write("m.yaml", GPT + "train:\n  steps: 7\noptimizer:\n  groups:\n    - match: a\n")
    loaded = load("m.yaml", "train.seed=3", "parallel=3d")
    assert (loaded.source("train.steps"), str(loaded.locate("train.steps"))) == (
        "file",
        "m.yaml:3:10",
    )
    assert str(loaded.locate("optimizer.groups.0.match")) == "m.yaml:6:14"
    assert loaded.locate("train.seed").text == "train.seed=3"
    assert loaded.source("train.seed") == loaded.source("parallel.tp") == "command line"
    with pytest.raises(UserError, match=r"m\.yaml:3:10"), loaded.locating():
        raise UserError("too few", key="train.steps")


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + b"model:\r\n  spec: gpt\r\ntrain:\r\n  steps: 10\r\n",
        "model:\n  spec: gpt\ntrain:\n  steps: 10\n".encode("utf-16"),
        "model:\n\xa0\xa0spec:\xa0gpt\ntrain:\n\xa0\xa0steps: 10\n".encode(),
        b"---\nmodel: {spec: gpt, args: }\nparallel:\ntrain: {steps: 010}\n---\n",
        b'{"model": {"spec": "gpt"}, "train": {"steps": "10"}}',
        b"model: {spec: gpt}\ntrain: {<<: {steps: 3, seed: 0}, steps: 1e1}",
    ],
)
def test_files_as_people_save_them(data):
    Path("m.yaml").write_bytes(data)
    config = load("m.yaml").config
    assert (config.model, config.train.steps) == (ModelConfig(spec="gpt"), 10)
    assert type(config.train.steps) is int


@pytest.mark.parametrize("text", ["3e-4", "3E-4", "3.0e-4", "'3e-4'", ".0003", "0.3e-3"])
def test_spellings_of_a_rate(write, text):
    assert load(write("m.yaml", GPT + f"optimizer: {{lr: {text}}}")).config.optimizer.lr == 3e-4


def test_free_form_values_keep_their_types(write):
    write("m.yaml", "model: {hf: a/b, config: {eps: 1e-5, tag: '1', id2label: {0: x}, on: no}}")
    expected = {"eps": 1e-5, "tag": "1", "id2label": {0: "x"}, "on": False}
    assert load("m.yaml").config.model.config == expected


def test_overrides():
    config = load(
        "demo",
        "model.args.layers=2",
        "model.args.dropout=0.1",
        "~model.args.heads",
        "+train.seed=5",
        "++train.steps=9",
        "~parallel.tp",
        "train.grad_clip=null",
        "optimizer.betas.1=0.5",
        "optimizer.groups=[{match:'*.bias',lr_scale:2}]",
        "train={seq_len:8}",
    ).config
    assert config.model.args == {
        "vocab": 256,
        "layers": 2,
        "hidden": 64,
        "context": 8,
        "dropout": 0.1,
    }
    assert (config.train.seed, config.train.steps, config.train.grad_clip) == (5, 9, None)
    assert (config.parallel.tp, config.parallel.dp) == (1, 2)
    assert config.optimizer.betas == (0.9, 0.5)
    assert config.optimizer.groups == [ParameterGroup(match="*.bias", lr_scale=2.0)]


@pytest.mark.parametrize("name", ["1.10", "007", "données (2)", "a=b,c=d", "true", "my run"])
def test_a_path_on_the_command_line_is_taken_as_typed(name, tmp_path):
    assert load("demo", f"out={name}").config.out == str(tmp_path / name)


def test_interpolation(write, monkeypatch, tmp_path):
    monkeypatch.setenv("STEPS", "12")
    write(
        "m.yaml",
        """
        model: {spec: gpt, args: {context: "${train.seq_len}"}}
        train:
          steps: ${oc.env:STEPS}
          seq_len: ???
        out: runs/lr${optimizer.lr}
        """,
    )
    config = load("m.yaml", "train.seq_len=32").config
    assert (config.model.args, config.train.steps) == ({"context": 32}, 12)
    assert config.out == str(tmp_path / "runs/lr0.0003")


def test_paths_start_from_whoever_wrote_them(write, tmp_path):
    for name in ("shared/init.safetensors", "project/net.sw", "plan.sw"):
        write(name)
    write("shared/base.yaml", "model: {weights: init.safetensors}\ndata: {path: [a.txt, b]}")
    write("project/m.yaml", "defaults: [../shared/base]\nmodel: {spec: net.sw}\nout: here")
    config = load("project/m.yaml", "strategy=plan.sw").config
    assert config.model.weights == f"{tmp_path}/shared/init.safetensors"
    assert config.data.path == [f"{tmp_path}/shared/a.txt", f"{tmp_path}/shared/b"]
    assert config.model.spec == f"{tmp_path}/project/net.sw"
    assert (config.strategy, config.out) == (f"{tmp_path}/plan.sw", f"{tmp_path}/project/here")


def test_a_name_is_a_path_only_if_it_is_there(write, tmp_path):
    write("org/local/config.json")
    write("gpt/notes.txt")
    assert load({"model": {"hf": "org/local"}}).config.model.hf == f"{tmp_path}/org/local"
    assert load({"model": {"hf": "org/remote"}}).config.model.hf == "org/remote"
    assert load({"model": {"spec": "gpt"}}).config.model.spec == "gpt"


@pytest.mark.parametrize(
    ("order", "steps"), [("base, _self_", 2), ("base", 2), ("_self_, base", 1)]
)
def test_self_sets_the_order(write, order, steps):
    write("base.yaml", GPT + "train: {steps: 1, seed: 4}")
    train = load(write("m.yaml", f"defaults: [{order}]\ntrain: {{steps: 2}}")).config.train
    assert (train.steps, train.seed) == (steps, 4)


@pytest.mark.parametrize(
    "entry", ["optimizer: sgd", "override optimizer: sgd", "/optimizer: sgd", "optimizer/sgd"]
)
def test_a_shipped_group_in_a_defaults_list(write, entry):
    write("m.yaml", f"defaults:\n  - model: llama\n  - {entry}\n")
    config = load("m.yaml").config
    assert (config.model.spec, config.optimizer.name) == ("llama", "sgd")
    assert load("m.yaml", "optimizer=adam").config.optimizer.name == "adam"


def test_hydras_own_groups_may_be_overridden(write):
    write("m.yaml", GPT + "defaults: [_self_, {override hydra/job_logging: disabled}]")
    assert load("m.yaml").config.model.spec == "gpt"
    write("m.yaml", GPT + "defaults: [_self_, {override hydra/job_logging: absent}]")
    with pytest.raises(UserError, match="hydra/job_logging/absent"):
        load("m.yaml")


def test_the_users_own_groups(write):
    write("model/small.yaml", "spec: gpt\nargs: {layers: 1, heads: 1}")
    write("model/large.yaml", "spec: gpt\nargs: {layers: 9}")
    write("experiment/long.yaml", "# Longer.\n# @package _global_\ntrain: {steps: 500}")
    write("m.yaml", "defaults:\n  - model: small\n  - optional extra: absent\n  - _self_")
    assert load("m.yaml").config.model.args == {"layers": 1, "heads": 1}
    config = load("m.yaml", "model=large", "+experiment=long").config
    assert (config.model.args, config.train.steps) == ({"layers": 9}, 500)
    with pytest.raises(UserError, match="no `defaults` list has `experiment`"):
        load("m.yaml", "~experiment")
    write("n.yaml", "defaults: [m, {experiment: long}, {override model: large}]")
    config = load("n.yaml", "~experiment").config
    assert (config.model.args, config.train.steps) == ({"layers": 9}, 100)


def test_a_file_can_extend_a_recipe(write):
    config = load(write("m.yaml", "defaults: [demo]\nparallel: {tp: 1}")).config
    assert (config.parallel.dp, config.parallel.tp) == (2, 1)


@pytest.mark.parametrize("text", ["devices: 16", "cluster: {devices: 16}"])
def test_a_group_takes_a_file(write, text):
    write("my site/mine.yaml", text)
    config = load("demo", "cluster=./my site/mine.yaml", "parallel=fsdp").config
    assert (config.cluster.devices, config.parallel.dp, config.parallel.zero) == (16, 16, 3)


def test_a_later_model_replaces_an_earlier_one_and_its_settings(write):
    expected = ModelConfig(hf="a/b", pretrained=False)
    assert load("demo", "model.pretrained=false", "model.hf=a/b").config.model == expected
    assert load("demo", "~model.spec", "model.hf=a/b").config.model == ModelConfig(hf="a/b")
    write("m.yaml", "defaults: [demo]\nmodel: {hf: a/b, pretrained: false}")
    assert load("m.yaml").config.model == expected
    with pytest.raises(UserError, match=r"`model\.args` has no effect"):
        load("demo", "model.args.layers=2", "model.hf=a/b")


def test_a_sweep_gives_each_run_its_own_folder(tmp_path):
    overrides = ["parallel.zero=range(0,2)", "optimizer=glob(adam*)", "train.steps=3", "out=o"]
    runs = [loaded.config for loaded in load_configs("demo", overrides, multirun=True)]
    assert [(c.parallel.zero, c.optimizer.name, c.train.steps, c.out) for c in runs] == [
        (zero, name, 3, f"{tmp_path}/o/parallel.zero={zero},optimizer={name}")
        for zero in (0, 1)
        for name in ("adam", "adamw")
    ]


def test_swept_paths_stay_inside_out_and_apart(tmp_path):
    runs = load_configs("demo", ["data.path=../a/b.txt,../a_b.txt"], multirun=True)
    outs = {Path(loaded.config.out) for loaded in runs}
    assert len(outs) == 2
    assert {out.parent for out in outs} == {tmp_path / "build/demo"}


def test_a_sweep_keeps_an_out_that_differs_already(tmp_path):
    runs = load_configs("demo", ["train.seed=1,2", "out=s${train.seed}"], multirun=True)
    assert [loaded.config.out for loaded in runs] == [f"{tmp_path}/s1", f"{tmp_path}/s2"]


@pytest.mark.parametrize("as_mapping", [False, True])
def test_the_command_and_the_yaml_reproduce_the_config(write, monkeypatch, as_mapping):
    settings = {
        "model": {"hf": "a/b", "config": {"tag": "1e3", "text": r"it's \${not} a, b", "x": None}},
        "optimizer": {"groups": [{"match": "*.bias"}], "lr": 1e-5},
    }
    write("mine.yaml", "devices: 4")
    conf = settings if as_mapping else write("it's here/m.yaml", load(settings).to_yaml())
    overrides = ["data.path=my text.txt", "cluster=mine.yaml", "train.seed=1,2"]
    loaded = load_configs(conf, overrides, multirun=True)[1]
    assert loaded.config.model.config["text"] == "it's ${not} a, b"

    monkeypatch.chdir(write("elsewhere/resolved.yaml", loaded.to_yaml()).parent)
    out = f"out={format_value(loaded.config.out)}"
    assert load("resolved.yaml", out).config == loaded.config
    name, *words = [*shlex.split(loaded.command), out]
    assert name == "compile"
    again = load({}, *words) if as_mapping else load(words[0].removeprefix("conf="), *words[1:])
    assert again.config == loaded.config


def test_the_yaml_leaves_a_strategy_files_settings_to_it(write):
    write("plan.sw")
    loaded = load({"model": {"spec": "gpt"}, "strategy": "plan.sw", "parallel": {"dp": 2}})
    again = load(write("resolved.yaml", loaded.to_yaml()), f"out={loaded.config.out}")
    assert (again.source("parallel.dp"), again.source("parallel.tp")) == ("file", "default")
    assert dataclasses.asdict(again.config) == dataclasses.asdict(loaded.config)


def test_a_callers_own_hydra_is_left_as_it_was(write, tmp_path):
    write("app/theirs.yaml", "answer: 42")
    with hydra.initialize_config_dir(str(tmp_path / "app"), version_base=None):
        assert load("demo").config.parallel.pp == 2
        assert hydra.compose("theirs").answer == 42
