import math
from dataclasses import asdict
from pathlib import Path

import pytest

from shardwright.backends.runtime.optimizer import parameter_rules
from shardwright.backends.runtime.schedule import learning_rate
from shardwright.compiler.cli import main
from shardwright.compiler.strategy.mesh import resolve_mesh, resolve_micro_batches
from shardwright.compiler.strategy.settings import Settings
from shardwright.ir.diagnostics import UserError

GLOBAL, MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
STEPS = "gradient_accumulation_steps"
ADAM = {"type": "Adam", "params": {"lr": 0.5, "weight_decay": 0.1}}


def batch_of(loaded):
    settings = Settings(loaded, [])
    steps = resolve_micro_batches(settings, resolve_mesh(settings))
    return loaded.config.train.micro_batch, steps, loaded.config.parallel.dp


@pytest.mark.parametrize(
    ("keys", "overrides", "expected"),
    [
        ({GLOBAL: 48, MICRO: 4}, "parallel.dp=3", (4, 4, 3)),
        ({MICRO: 4, STEPS: 5}, "parallel.dp=3 parallel.pp=2", (4, 5, 3)),
        ({GLOBAL: 48, STEPS: 2}, "parallel.dp=3", (8, 2, 3)),
        ({GLOBAL: 48}, "parallel.dp=4", (12, 1, 4)),
        ({MICRO: 4}, "parallel.dp=2 parallel.pp=2", (4, 1, 2)),
        ({GLOBAL: 48, MICRO: 4, STEPS: 3}, "", (4, 3, 4)),
        ({GLOBAL: 48, MICRO: 4, STEPS: 3}, "parallel.dp=2", (4, 6, 2)),
        ({GLOBAL: 48}, "parallel.dp=4 train.micro_batch=2", (2, 6, 4)),
        ({MICRO: 4, STEPS: 5}, "train.global_batch=8", (4, 2, 1)),
        ({GLOBAL: "auto", MICRO: "auto", STEPS: 2}, "train.global_batch=8", (4, 2, 1)),
    ],
)
def test_any_two_batch_keys_give_the_third(imported, keys, overrides, expected):
    assert batch_of(imported(keys).load(*overrides.split())) == expected


def test_a_batch_that_does_not_divide_is_refused(imported):
    with pytest.raises(UserError, match="48 is not 5 accumulation steps"):
        batch_of(imported({GLOBAL: 48, STEPS: 5}).load())


LOG = [0, 0, math.log(2) / math.log(3), 1]


@pytest.mark.parametrize(
    ("kind", "options", "rates"),
    [
        ("WarmupLR", {}, [r / 2 for r in [*LOG, 1, 1]]),
        ("WarmupLR", {"warmup_type": "linear", "warmup_min_lr": 0.2}, [0.2, 0.2, 0.3, 0.4, 0.5]),
        ("WarmupDecayLR", {"total_num_steps": 5}, [r / 1000 for r in [*LOG, 1, 0.5, 0, 0]]),
        (
            "WarmupCosineLR",
            {
                "total_num_steps": 5,
                "warmup_type": "linear",
                "warmup_min_ratio": 0.4,
                "cos_min_ratio": 0.2,
            },
            [0, 0.2, 0.3, 0.4, 0.3, 0.1, 0.1],
        ),
    ],
)
def test_rates(imported, kind, options, rates):
    scheduler = {"type": kind, "params": {"warmup_num_steps": 3, **options}}
    settings = asdict(imported({"optimizer": ADAM, "scheduler": scheduler}).load().config)
    assert [learning_rate(n + 1, settings) for n in range(len(rates))] == pytest.approx(rates)


def test_their_defaults_apply(imported):
    config = imported({"optimizer": ADAM, "fp16": {"enabled": True}}).load().config
    assert (config.optimizer.name, config.optimizer.betas) == ("adamw", (0.9, 0.999))
    assert (config.train.loss_scale.hysteresis, config.optimizer.count_skipped) == (2, False)
    bias = {"bias": {"role": "trainable", "shape": [4], "aliases": []}}
    assert parameter_rules(asdict(config.optimizer), bias) == {"bias": (1.0, 0.1)}


@pytest.mark.parametrize("enabled", ["auto", True])
def test_the_loss_scale_follows_the_precision(imported, enabled):
    result = imported({"fp16": {"enabled": enabled, "initial_scale_power": 10}})
    half, full = (result.load(f"train.precision={p}").config.train for p in ("fp16", "fp32"))
    assert (half.loss_scale.initial, half.reduce_precision) == (1024, "fp16")
    assert (full.loss_scale.initial, full.reduce_precision) == (65536, "fp32")


def test_legacy_keys_and_what_has_no_counterpart(imported, capsys):
    zero = {"stage": 2, "cpu_offload": True, "cpu_offload_param": True, "overlap_com": True}
    features = {"amp": {"enabled": False, "opt_level": "O1"}, "eigenvalue": {"enabled": True}}
    result = imported({"zero_optimization": zero, "bfloat16": {"enabled": True}, **features})
    config = result.load().config
    assert (config.memory.offload.optimizer, config.memory.offload.params) == ("cpu", "none")
    assert config.train.precision == "bf16"
    assert result.unsupported == {"zero_optimization.overlap_com", "eigenvalue.enabled"}
    for text in (capsys.readouterr().out, result.path.read_text()):
        assert "did you mean `zero_optimization.overlap_comm`" in text.partition("Unsupported:")[2]
    assert imported({"zero_optimization": True}).load().config.parallel.zero == 1
    with pytest.raises(UserError, match=r"`optimizer\.name` has no value"):
        imported({"optimizer": {"type": "Lamb"}}).load()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_hjson_as_people_save_it(imported, encoding):
    clean = imported({GLOBAL: 1000, "optimizer": ADAM}).load().config
    text = """// ours\n{\n train_batch_size: 1e3 # all\n\n /* "x": 1, */ optimizer: {
      type: ADAM\n params: {lr: "5E-1", weight_decay: .1\n},},}"""
    assert imported(text.replace("\n", "\r\n").encode(encoding)).load().config == clean


def test_users_text_stays_text(imported):
    folder = "/disk é/${oc.env:HOME}/\\${x}: #y"
    offload = {"device": "nvme", "nvme_path": folder}
    keys = {"zero_optimization": {"stage": 1, "offload_optimizer": offload}}
    config = imported({**keys, "a\nout: x\u2028strategy: y": 1, "@package z": 1}).load().config
    assert config.memory.offload.path == folder
    assert (Path(config.out).name, config.strategy) == ("imported", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n"a": 2}', "`a` is set twice"),
        ('{"a": {"b": 1', "invalid JSON"),
        ('{"a": 1 /* open', "invalid JSON"),
        ('{"a": 1e999}', "too large"),
        ("", "not a DeepSpeed config"),
        ('{"a":' * 5000, "nested more than"),
        (" " * 2**21, "larger than 1 MiB"),
        ('{\n"train_batch_size": 1.5}', "whole number from 1, not `1.5`\n --> ds.json:2"),
        ('{"zero_optimization": {"stage": 4}}', "must be 0, 1, 2 or 3"),
        ('{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "both enabled"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_writes_nothing(text, message, capsys):
    Path("ds.json").write_text(text)
    assert main(["import", "ds.json", "--out", "out.yaml"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out.yaml").exists()


def test_no_file_is_lost():
    source, out = Path("ds.json"), Path("model.yaml")
    source.write_text('{"train_batch_size": 4}')
    out.write_text("mine")
    assert main(["import", "ds.json", "--out", "model.yaml"]) == 2
    assert main(["import", "ds.json", "--out", "ds.json", "--force"]) == 2
    assert (out.read_text(), source.read_text()) == ("mine", '{"train_batch_size": 4}')
    assert main(["import", "ds.json", "--out", "model.yaml", "--force"]) == 0
    assert Path("model.yaml.backup-1").read_text() == "mine"
    assert "global_batch: 4" in out.read_text()


@pytest.mark.parametrize(("enabled", "expected"), [(True, (True, "p")), (False, (None, None))])
def test_boards(imported, enabled, expected):
    boards = {"tensorboard": {"enabled": enabled}, "wandb": {"enabled": enabled, "project": "p"}}
    monitor = imported({"train_batch_size": 2, **boards}).load().config.monitor
    assert (monitor.tensorboard, monitor.wandb) == expected


@pytest.mark.parametrize(
    ("params", "scheduler", "adam", "muon"),
    [
        ({"lr": 0.5}, {}, 0.5, 0.5),
        ({}, {}, 3e-4, 0.02),
        ({"lr": 0.5, "muon_lr": 2, "ns_method": "gram"}, {}, 0.5, 2),
        ({"lr": 0.5, "adam_lr": 0.1}, {}, 0.1, 0.5),
        ({"muon_lr": 2}, {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1}}, 0.1, 0.1),
    ],
)
def test_muon_and_adam_have_their_own_rates(imported, params, scheduler, adam, muon):
    scheduled = {"scheduler": scheduler} if scheduler else {}
    result = imported({MICRO: 1, "optimizer": {"type": "Muon", "params": params}, **scheduled})
    options = result.load().config.optimizer
    assert (options.name, options.momentum, options.eps) == ("muon", 0.95, 1e-10)
    assert (options.lr, options.lr * options.muon_lr_scale) == pytest.approx((adam, muon))
    assert not result.unsupported
