import re
from pathlib import Path

import pytest

from shardwright.compiler.dsl.functions import FUNCTIONS
from shardwright.compiler.dsl.layers import LAYERS
from shardwright.compiler.dsl.signatures import signature_of
from tests.dsl.helpers import build, resolve, token_ids

MANUAL = (Path(__file__).parents[2] / "docs" / "dsl.md").read_text(encoding="utf-8")
BUILT_INS = {
    **{name: layer.build for name, layer in LAYERS.items()},
    **{name: function.run for name, function in FUNCTIONS.items()},
}


def test_the_examples_work_together():
    examples = re.findall(r"```sw\n(.*?)```", MANUAL, re.DOTALL)
    assert build("".join(examples))(token_ids()).shape == (2, 6, 256)
    strategy = resolve(model="model: {spec: net.sw}\n")
    assert strategy.mesh.world_size == 8
    assert strategy.cuts == ("blocks.2",)


@pytest.mark.parametrize("name", BUILT_INS)
def test_every_signature_is_listed(name):
    assert f"`{signature_of(name, BUILT_INS[name])}`" in MANUAL
