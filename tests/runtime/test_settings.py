"""`key=value` at launch, and the learning-rate schedules."""

import json
import re

import pytest

from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.optimizer import parameter_rules
from shardwright.backends.runtime.schedule import learning_rate
from shardwright.backends.runtime.settings import LAUNCH_SETTINGS, flatten, read_settings
from tests.runtime import toy


@pytest.fixture
def program(tmp_path, monkeypatch):
    (tmp_path / "settings.json").write_text(json.dumps(toy.make_settings(warmup_ratio=0.5)))
    (tmp_path / "a.bin").write_bytes(b"\1\0")
    (tmp_path / "a.txt").write_text("text")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_launch_setting_is_in_the_schema_and_takes_its_default():
    defaults = flatten(toy.make_settings())
    refused = [key for key, kind in LAUNCH_SETTINGS.items() if not kind.accepts(defaults[key])]
    # A program that offloads to disk needs a folder, and only the compiler has the built-in text.
    assert refused == ["memory.offload.path", "data.path"]


def test_overrides(program):
    overrides = {
        "optimizer.lr": ("1e-4", 1e-4),
        "optimizer.betas": ("[.8, 0.9]", [0.8, 0.9]),
        "optimizer.warmup_steps": ("0", 0),
        "train.grad_clip": ("null", None),
        "train.seq_len": ("6", 6),  # compiled in, but no change
        "data.shuffle": ("True", True),
        "data.path": ("[a.bin,'a.bin']", [str(program / "a.bin")] * 2),
    }
    settings = read_settings(program, [f"{key}={text}" for key, (text, _) in overrides.items()])
    assert flatten(settings).items() >= {k: value for k, (_, value) in overrides.items()}.items()
    assert settings["optimizer"]["warmup_ratio"] is None
    assert settings["data"]["prepared"]["files"] == settings["data"]["path"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "did you mean `optimizer.lr`?"),
        ("lr=1", "did you mean `optimizer.lr`?"),
        ("parallel.tp=2", "run `compile conf=toy.yaml out=OUT parallel.tp=2`"),
        ("model.args.name=a b", "run `compile conf=toy.yaml out=OUT 'model.args.name=a b'`"),
        ("data.path=a.txt", "run `compile conf=toy.yaml out=OUT data.path=a.txt`"),
        ("data.path=b.bin", "No such file"),
        ("data.path=b*.bin", "no file matches"),
        ("train.steps=1.5", "must be a whole number from 1, not `1.5`"),
        ("optimizer.lr=nan", "must be a number from 0"),
        ("optimizer.groups=[{lr_scale:2}]", "must be a list such as"),
        ("optimizer.momentum=0.9", "has no effect with optimizer.name=adamw"),
        ("train.steps", "neither a flag nor key=value"),
    ],
)
def test_bad_overrides(program, override, message):
    with pytest.raises(UsageError, match=re.escape(message.replace("OUT", str(program)))):
        read_settings(program, [override])


def compiled_with(program, section, **values):
    settings = toy.make_settings()
    settings[section] |= values
    (program / "settings.json").write_text(json.dumps(settings))


def test_a_share_of_the_rate_follows_it_until_it_is_replaced(program):
    shares = {"min_lr_ratio": 0.25, "warmup_start_ratio": 0.5}
    compiled_with(program, "optimizer", schedule="linear", warmup_steps=2, decay_steps=3, **shares)

    def rates(*overrides):
        settings = read_settings(program, ["optimizer.lr=8", *overrides])
        return [learning_rate(step, settings) for step in (1, 2, 3)]

    assert rates() == [6, 8, 2]
    assert rates("optimizer.min_lr=0", "optimizer.warmup_start_lr=0") == [4, 8, 0]


def test_held_out_files_replace_a_fraction(program):
    compiled_with(program, "eval", fraction=0.1)
    assert read_settings(program, ["eval.path=null"])["eval"]["fraction"] == 0.1
    settings = read_settings(program, ["eval.path=a.bin"])
    assert settings["eval"]["fraction"] is None
    assert settings["data"]["prepared"]["held_out"] == [str(program / "a.bin")]


@pytest.mark.parametrize(
    ("override", "message"),
    [("data.weights=[1,2]", "has no effect"), ("data.dataset.n=30", "data.dataset={n:30}")],
)
def test_bad_overrides_of_a_dataset(program, override, message):
    compiled_with(program, "data", dataset={"_target_": "a.B"})
    with pytest.raises(UsageError, match=re.escape(message)):
        read_settings(program, [override])


@pytest.mark.parametrize("pattern", ["embed", "*.shift"])
def test_a_group_must_match_a_trained_parameter(pattern):
    options = toy.make_settings(groups=[{"match": pattern}])["optimizer"]
    with pytest.raises(UsageError, match="matches no trained parameter"):
        parameter_rules(options, toy.ENTRIES)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"warmup_steps": 4}, {1: 2, 2: 4, 4: 8, 21: 8}),
        ({"warmup_ratio": 0.1}, {1: 4, 2: 8}),
        ({"schedule": "linear", "min_lr": 4}, {1: 8, 6: 7, 21: 4}),
        ({"schedule": "linear", "warmup_steps": 2, "decay_steps": 6}, {2: 8, 3: 6, 6: 0, 21: 0}),
        ({"schedule": "cosine", "decay_steps": 4}, {1: 8, 2: 6, 3: 2, 4: 0}),
        ({"schedule": "wsd"}, {1: 8, 17: 8, 18: 6, 21: 0}),
    ],
    ids=str,
)
def test_schedules(options, rates):
    settings = toy.make_settings(lr=8, **options)
    settings["train"]["steps"] = 21
    assert {step: learning_rate(step, settings) for step in rates} == pytest.approx(rates)
