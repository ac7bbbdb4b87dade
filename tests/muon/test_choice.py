"""Which parameters Muon steps, and how the user has a say."""

import json

import pytest
import torch.nn.functional as F
from torch import nn

from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.settings import read_settings
from shardwright.compiler import compile_program
from shardwright.ir.diagnostics import UserError
from shardwright.ir.text import format_ir, parse_ir
from tests.experts.support import mixture_case

MISNAMED = {"module": {"_target_": f"{__name__}.Misnamed"}}


class Misnamed(nn.Module):
    """No name says what a parameter is for."""

    def __init__(self):
        super().__init__()
        self.proj, self.one_hot = nn.Embedding(256, 8), nn.Linear(256, 8)
        self.table, self.stack = nn.Linear(8, 4, bias=False), nn.ParameterDict()
        self.stack["heads"] = nn.Parameter(self.table.weight.new_ones(2, 4, 4))
        self.embed, self.lm_head, self.gate = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.mlp = nn.Linear(8, 256)

    def forward(self, ids):
        x = self.proj(ids) + self.one_hot(F.one_hot(ids, 256).float()) + self.table.weight
        x = x + self.lm_head(x) * self.gate(x) + x @ self.embed.weight.t() + self.embed.bias
        x = x.unflatten(-1, (2, 4)).transpose(1, 2) @ self.stack["heads"]
        return self.mlp(x.transpose(1, 2).flatten(2))


def compiled(out, *overrides, statements=None, **optimizer):
    conf = {"model": MISNAMED, "train": {"seq_len": 4}, "optimizer": {"name": "muon", **optimizer}}
    if statements:
        out.with_suffix(".sw").write_text(f"strategy {{\n{statements}\n}}")
        conf["strategy"] = str(out.with_suffix(".sw"))
    return compile_program(conf, [*overrides, f"out={out}"])


def chosen(program):
    return {name for name, p in program.lowered.program.graph.parameters.items() if p.muon_steps}


def test_hidden_matrices_are_found_from_the_graph(out):
    program = compiled(out)
    assert chosen(program) == {"embed.weight", "lm_head.weight", "stack.heads"}
    parameters = program.lowered.program.graph.parameters
    assert parse_ir(format_ir(program.lowered.program)).graph.parameters == parameters
    assert read_settings(out)["optimizer"]["momentum"] == 0.95

    assert read_settings(out, ["optimizer.groups=[{match:mlp.*,lr_scale:2}]"])
    for override in ("optimizer.name=adamw", "optimizer.groups=[{match:mlp.*,rule:muon}]"):
        with pytest.raises(UsageError, match="compiled into the program"):
            read_settings(out, [override])


def test_groups_win_over_statements_and_the_record_compiles_alike(out, tmp_path):
    groups = [{"match": "mlp.*", "rule": "muon"}, {"match": "*", "lr_scale": 2}]
    said = "update {mlp, embed} with adamw\nupdate one_hot with muon"
    program = compiled(out, statements=said, groups=groups, momentum=0)
    assert chosen(program) == {"mlp.weight", "one_hot.weight", "lm_head.weight", "stack.heads"}
    assert program.config.optimizer.momentum == 0

    record = out / "config.yaml", [f"strategy={out}/strategy.sw", f"out={tmp_path}/again"]
    layouts = (each.out / "layout.json" for each in (program, compile_program(*record)))
    assert json.loads(next(layouts).read_text()) == json.loads(next(layouts).read_text())
    assert not chosen(compile_program(record[0], [*record[1], "optimizer.name=adamw"]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": [{"match": "*.bias", "rule": "muon"}]}, "`\\*.bias` names no trained matrix"),
        ({"groups": [{"match": "*", "rule": "adamw"}]}, "Muon has no matrix to step"),
        ({"name": "sgd", "statements": "update mlp with muon"}, "no effect with `optimizer.name"),
        ({"statements": "update mlp with lion"}, "`lion` is not a rule for matrices"),
    ],
)
def test_a_rule_that_cannot_hold_is_refused(settings, message, out):
    with pytest.raises(UserError, match=message):
        compiled(out, **settings)


def test_a_recorded_config_gets_muons_momentum_when_it_turns_to_muon(out, tmp_path):
    compile_program("demo", [f"out={out}"])
    again = compile_program(out / "config.yaml", ["optimizer.name=muon", f"out={tmp_path / 'b'}"])
    assert again.config.optimizer.momentum == 0.95


@pytest.mark.thorough
def test_the_stacked_biases_of_experts_are_no_matrices(tmp_path, out):
    everything = "optimizer.groups=[{match:'*.experts.*',rule:muon}]"
    case = mixture_case(tmp_path, "gpt_oss")
    for groups in ("", everything):
        stepped = chosen(case.compile(out, "optimizer.name=muon", groups))
        of_experts = {name.rpartition(".")[2] for name in stepped if ".experts." in name}
        assert of_experts == {"gate_up_proj", "down_proj"}
