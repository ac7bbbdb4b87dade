"""The forward of a module with the experts interface is not traced, so it may do nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwright.ir.diagnostics import UserError
from tests.dispatch.nets import Experts, Steered
from tests.support.oracle import module_case

SIZES = 4, 24, 40


class Doubled(Experts):
    def forward(self, tokens, chosen, weights):
        return 2 * super().forward(tokens, chosen, weights)


class Normed(Experts):
    def forward(self, tokens, chosen, weights):
        return super().forward(F.normalize(tokens), chosen, weights)


class Dropping(Experts):
    def forward(self, tokens, chosen, weights):
        return F.dropout(super().forward(tokens, chosen, weights), 1e-6)


class Gained(Experts):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain = nn.Parameter(torch.ones(()))


class Sized(Experts):
    """Is right at its own sizes alone."""

    def forward(self, tokens, chosen, weights):
        return super().forward(tokens, chosen, weights) * tokens.shape[1] / SIZES[1]


def with_experts(name):
    model = Steered(hidden=SIZES[1], width=SIZES[2])
    model.layers[1].experts = globals()[name](*SIZES)
    return model


def compile_with(name, out):
    model = {"module": {"_target_": f"{__name__}.with_experts", "name": name}}
    return module_case(out.parent, with_experts(name), model).compile(out)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Doubled", "gives another result"),
        ("Normed", "gives another result"),
        ("Dropping", "draws random numbers"),
        ("Gained", "has the parameter `gain`"),
    ],
)
def test_a_forward_that_does_more_is_refused(name, cause, out):
    with pytest.raises(UserError, match=f"(?s)`layers.1.experts` has the experts.*{cause}"):
        compile_with(name, out)


def test_a_forward_may_rely_on_its_sizes(out):
    blocks = compile_with("Sized", out).lowered.history["trace"].blocks.values()
    assert sum(op.kind == "experts" for block in blocks for op in block.forward.ops) == 2
