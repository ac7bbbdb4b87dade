"""The `compile` command: its summary, and for wrong input status 2 with nothing written."""

import numpy as np
import pytest

from shardwright.compiler.cli import compile_main

GPT = "model: {spec: gpt, args: {vocab: 101, layers: 2, hidden: 16, heads: 2}}\n"
BRANCHING = """\
from torch import nn
class Net(nn.Embedding):
    def forward(self, ids):
        if ids.sum() > 3:
            ids = ids // 2
        return super().forward(ids)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "branching.py").write_text(BRANCHING)
    (tmp_path / "broken.sw").write_text("strategy {\n  mesh dp=\n}\n")
    np.array([5] * 700 + [101], dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    return tmp_path


@pytest.mark.parametrize(
    "config, words",
    [
        (GPT + "paralel: {dp: 2}", ["model.yaml:2:1", "parallel"]),
        (GPT + "strategy: broken.sw", ["broken.sw:2"]),
        (GPT + "parallel: {dp: 2}\ntrain: {global_batch: 5}", ["model.yaml:3", "does not divide"]),
        (GPT + "data: {path: tokens.bin}", ["tokens.bin", "101", "700"]),
        (GPT + "optimizer: {groups: [{match: nothing}]}", ["model.yaml:2", "nothing"]),
        (
            "model: {module: {_target_: branching.Net, num_embeddings: 256, embedding_dim: 256}}",
            ["branching.py:4", "if ids.sum() > 3"],
        ),
    ],
)
def test_compile_refuses(folder, capsys, config, words):
    (folder / "model.yaml").write_text(config)
    assert compile_main(["conf=model.yaml"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("error: ") and "Traceback" not in error
    assert all(word in error for word in [*words, "help: "]), error
    assert not (folder / "build" / "model").exists()


def test_the_summary_names_the_plan_and_the_next_command(folder, capsys):
    assert compile_main(["conf=demo", "parallel.zero=2"]) == 0
    summary = capsys.readouterr().out
    for words in (
        "dp=2 x tp=2 x pp=2 = 8 ranks, ZeRO-2",
        "embedding, blocks.0, blocks.1",
        "blocks.*.{qkv, up}",
        "shardwright run build/demo",
    ):
        assert words in summary
    assert "warning" not in summary


def test_the_summary_says_what_an_operator_without_a_rule_costs(net, out, capsys):
    net("Convolutional").compile(out)
    assert compile_main([f"conf={net('Convolutional').folder}/model.yaml", "parallel.tp=2"]) == 0
    assert "has no sharding rule and runs whole: 18.4 kB gathered" in capsys.readouterr().out


def test_the_summary_lists_split_parameters_that_are_no_layers(net, out, capsys):
    net("Einsum").compile(out)
    assert compile_main([f"conf={net('Einsum').folder}/model.yaml", "parallel.tp=2"]) == 0
    assert "also split  layers.*.qkv, layers.*.out" in capsys.readouterr().out
