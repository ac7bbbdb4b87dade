"""The runtime under a hand-written stage, against plain PyTorch."""

import importlib
import math
import subprocess
import sys

import pytest
import torch

from shardwright.backends.runtime.launch import choose_device
from shardwright.backends.runtime.mesh import connect
from shardwright.backends.runtime.model import Model
from shardwright.backends.runtime.optimizer import Optimizer
from shardwright.backends.runtime.seeds import Seeds
from tests.runtime import toy
from tests.support.ranks import run_program, run_ranks

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "parallel",
    [
        {},
        {"dp": 2, "tp": 2, "pp": 2},
        {"dp": 3, "zero": 1},
        {"dp": 2, "pp": 2, "zero": 2},
        {"dp": 2, "tp": 2, "pp": 2, "zero": 3},
        {"tp": 4},  # the last rank holds nothing but padding
    ],
    ids=str,
)
def test_every_layout_follows_sgd(tmp_path, parallel):
    out = toy.write_program(tmp_path, toy.make_settings(name="sgd", momentum=0.9), **parallel)
    run_program(out)
    expected = toy.train_plainly(toy.decayed(torch.optim.SGD, momentum=0.9))
    assert all(norm > 0.25 for _, norm in expected[0]), "clipping must bite"
    toy.assert_matches(out / "run", expected)


@pytest.mark.parametrize(("name", "kind"), [("adamw", "AdamW"), ("adam", "Adam")])
def test_adam_follows_torch_with_groups(tmp_path, name, kind):
    def make(trained):
        optimizer = toy.decayed(getattr(torch.optim, kind), betas=(0.9, 0.95))(trained)
        groups = dict(zip(trained, optimizer.param_groups, strict=True))
        groups["embed.table"] |= {"lr": 0.005, "weight_decay": 0.0}
        groups["layers.1.scale"] |= {"weight_decay": 0.3}
        return optimizer

    out = toy.write_program(tmp_path, toy.make_settings(name=name), dp=2, zero=1)
    groups = "[{match:head.*,lr_scale:0.1,weight_decay:0}, {match:'*.1.scale',weight_decay:0.3}]"
    run_program(out, f"optimizer.groups={groups}")
    toy.assert_matches(out / "run", toy.train_plainly(make))


def test_replicas_stay_bitwise_equal(tmp_path):
    def final_weights(train):
        stages = []
        stage_class = importlib.import_module("stages").Stage
        step = stage_class.step
        stage_class.step = lambda self, batch: stages.append(self) or step(self, batch)
        train()
        return {share.name: share.weights.read() for share in stages[0].model.shares}

    ranks = run_program(toy.write_program(tmp_path, dp=2, tp=2, pp=2), around=final_weights)
    assert not torch.equal(ranks[0]["embed.table"], toy.initial_weights()["embed.table"].flatten())
    assert all(torch.equal(rank["embed.table"], ranks[0]["embed.table"]) for rank in ranks)
    assert all(
        torch.equal(rank["layers.0.scale"], ranks[0]["layers.0.scale"]) for rank in ranks[:4]
    )


def test_one_ranks_infinite_gradient_skips_the_step_everywhere():
    def rank():
        layout = toy.make_layout(dp=2, pp=2, zero=3)
        with connect(layout, CPU) as mesh:
            model = Model(mesh, layout)
            optimizer = Optimizer(mesh, model, toy.make_settings())
            trained = [share for share in model.shares if share.grads is not None]
            for share in trained:
                with share.weights.open("w") as weights, share.grads.open("w") as grads:
                    weights.fill_(1)
                    grads.fill_(1)
                    if mesh.rank == 3 and share is trained[0]:
                        grads[-1] = math.inf
            assert optimizer.step(None).grad_norm == math.inf
            assert (optimizer.steps, optimizer.updates) == (1, 0)
            assert all(s.weights.read().eq(1).all() and not s.grads.read().any() for s in trained)
            assert not any(moment.read().any() for *_, moment in optimizer.moments)

            optimizer.step(None)  # with zero gradients, only the decay acts
            for share in trained:
                left = 1 - 0.05 * 0.1 * (len(share.entry["shape"]) > 1)
                weights = share.weights.read()
                torch.testing.assert_close(weights, torch.full_like(weights, left))

    run_ranks(4, rank)


def test_the_norm_of_a_large_gradient_is_accurate():
    layout = toy.make_layout()
    layout["parameters"] = toy.ENTRIES | {
        "embed.table": toy.ENTRIES["embed.table"] | {"shape": [2**13, 2**10]}
    }
    with connect(layout, CPU) as mesh:
        model = Model(mesh, layout)
        grad = model.bucket("embed").grads["table"]
        expected = grad.normal_(generator=torch.Generator().manual_seed(0)).double().norm().item()
        result = Optimizer(mesh, model, toy.make_settings(name="sgd")).step(None)
    assert result.grad_norm.item() == pytest.approx(expected, rel=1e-5)


def test_zero_3_holds_whole_buffers_only_while_they_are_used():
    def rank():
        layout = toy.make_layout(dp=2, zero=3)
        with connect(layout, CPU) as mesh:
            layer = Model(mesh, layout).bucket("layers.0")
            assert layer.owned_weights.tensor.untyped_storage().nbytes() == 4 * 160 // 2
            layer.start_all_gather()
            layer.wait_all_gather()
            assert set(layer.weights) == set(toy.LAYER)
            layer.release_weights()
            layer.take_grads()
            layer.start_reduce_scatter()
            layer.wait_reduce_scatter()
            assert (set(layer.weights), layer.grads) == ({"gain", "fixed"}, {})

    run_ranks(2, rank)


def test_a_link_moves_strided_and_boolean_tensors_both_ways():
    def rank():
        with connect(toy.make_layout(pp=2), CPU) as mesh:
            mine = torch.arange(6.0).view(2, 3) + mesh.rank
            link = mesh.link(1 - mesh.rank)
            wanted = [((3, 2), torch.float32), ((2, 3), torch.bool)]
            received = link.start(send=[mine.T, mine > 2], receive=wanted)
            link.wait()
            return mine, received

    (first, _), (_, received) = run_ranks(2, rank)
    torch.testing.assert_close(received, [first.T, first > 2])


def test_seeds_replay_and_differ_by_every_part_of_the_key():
    def draw(key, *use):
        Seeds(CPU, key).use(*use)
        return torch.rand(()).item()

    with torch.random.fork_rng(devices=[]):
        assert draw((0, 1), 2, 3) == draw((0, 1), 2, 3)
        assert len({draw((0, 1), 2, 3), draw((1, 0), 2, 3), draw((0, 1), 23), draw((0, 1), 2)}) == 4


@pytest.mark.parametrize(("gpus", "expected"), [(2, "cuda:1"), (1, "cpu")])
def test_gpus_are_used_only_if_each_rank_has_one(monkeypatch, gpus, expected):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert str(choose_device(None)) == expected


def test_the_program_passes_ruff_with_no_configuration(tmp_path):
    out = toy.write_program(tmp_path)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache"]
    subprocess.run([*command, "train.py", "runtime"], cwd=out, check=True)
