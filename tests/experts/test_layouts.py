"""Unmodified mixtures of experts match the plain model."""

import pytest

from tests.experts.support import mixture_case
from tests.support.division import layer_division

LAYOUTS = {
    "mixtral": "tp=2 pp=2 dp=2 zero=3 sequence=true schedule=zero_bubble",
    "qwen3_moe": "tp=2 recompute=full",
    "qwen2_moe": "tp=2 sequence=true recompute=selective activations=cpu",
    "gpt_oss": "tp=2",
}


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_mixture_matches_with_its_experts_split(tmp_path, out, family):
    compiled = mixture_case(tmp_path, family).check(out, LAYOUTS[family])
    assert "experts" in {op.kind for op in layer_division(compiled).split}
