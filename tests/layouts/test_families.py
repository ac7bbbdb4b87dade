"""Models that no rule names match the plain model, and their layers are really divided."""

import pytest

from tests.support import idioms
from tests.support.division import layer_division
from tests.support.oracle import module_case

LAYOUTS = {
    "llama": "",
    "mistral": "dp=2 zero=1",
    "qwen2": "dp=2 zero=2 recompute=full",
    "qwen3": "recompute=full",
    "gemma2": "dp=2 zero=3 recompute=full",
    "phi3": "dp=2 zero=3",
    "gpt2": "recompute=full",
    "gpt_neox": "dp=2 zero=0",
    "bloom": "",
}
ONE_SUM = ["all_reduce"]
IDIOMS = {
    "IndexedBias": ONE_SUM,
    "ComplexRotary": ONE_SUM,
    "WrittenInParts": ONE_SUM,
    "LearntFirstKey": ONE_SUM,
    "Activations": ONE_SUM,
    "Contractions": ONE_SUM,
    "Convolutions": ONE_SUM,
    "MultiQuery": ["all_gather", "all_gather", "all_reduce"],
}


@pytest.fixture
def idiom(tmp_path):
    def make(name):
        model = {"module": {"_target_": f"{idioms.__name__}.Net", "idiom": name}}
        return module_case(tmp_path, idioms.Net(name), model, steps=2, global_batch=2)

    return make


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_family_matches_with_every_matmul_split(family, out, name):
    division = layer_division(family(name).check(out, "tp=2 pp=2", LAYOUTS[name]))
    assert not division.whole
    assert len(division.split) >= 4 * 5  # in each layer: attention and at least four projections
    assert division.collectives == 2 * ONE_SUM


def test_a_matmul_that_stays_whole_is_seen(family, out):
    compiled = family("llama").compile(out, "tp=2", strategy="replicate model.layers.*.mlp")
    division = layer_division(compiled)
    assert len(division.whole) == 4 * 3
    assert 0.3 < division.share < 0.6


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_is_split_with_no_needless_collective(idiom, out, name):
    division = layer_division(idiom(name).check(out, "tp=2"))
    assert not division.whole
    assert division.collectives == IDIOMS[name]


def test_complex_numbers_stay_whole(idiom, out):
    idiom("ComplexSquare").check(out, "tp=2")
