"""Random models in random layouts match the plain model. SEEDS=100:400 draws others."""

import os
import random

import pytest

from shardwright.compiler.dsl import build_model
from tests.support.oracle import module_case
from tests.support.random_models import draw_layout, draw_model
from tests.support.thorough import thorough

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:20").split(":")))


@pytest.mark.parametrize(
    "seed", [thorough(seed) if seed in range(10, 20) else seed for seed in SEEDS]
)
def test_a_random_model_in_a_random_layout(tmp_path, out, seed):
    rng = random.Random(seed)
    text, vocab, layers = draw_model(rng)
    layout = draw_layout(rng, layers)
    print(text, layout)
    spec = tmp_path / "random.sw"
    spec.write_text(text)
    module = build_model(str(spec), {})
    case = module_case(tmp_path, module, {"spec": str(spec)}, vocab=vocab, steps=2, global_batch=24)
    case.check(out, layout)
