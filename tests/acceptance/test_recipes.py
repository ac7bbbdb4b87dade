"""The large recipes, at full size."""

import json

import pytest

from bench.giants import RECIPES, emitted_lines
from shardwright.compiler import compile_program
from shardwright.compiler.check.dry import dry_run

SIZES = {
    "bloom-176b": (176_247_271_424, 384),
    "mt-nlg-530b": (529_600_819_200, 2240),
    "gpt3-175b": (174_615_846_912, 1024),
    "llama3-8b": (8_030_261_248, 64),
    "llama3-8b-128k": (8_030_261_248, 64),
    "llama3-70b": (70_553_706_496, 1024),
    "llama3-405b": (405_853_388_800, 8192),
    "mixtral-8x7b": (46_702_792_704, 64),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_is_short_and_passes_the_dry_run(recipe, out):
    compile_program(recipe, [f"out={out}"])
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["parameters"], manifest["world_size"]) == SIZES[recipe]
    assert manifest["fits"]
    assert 0.1 < manifest["predicted"]["utilisation"] < 0.8
    assert emitted_lines(out) <= 3000
    assert dry_run(out) is None


def test_bloom_hides_its_data_parallel_and_pipeline_transfers(out):
    """There remain the first chunk's gather, and its sums after the step's last backward."""
    predicted = compile_program("bloom-176b", [f"out={out}"]).manifest["predicted"]
    exposed, step = predicted["exposed_by_axis"], predicted["step_seconds"]
    assert sum(exposed.values()) == pytest.approx(predicted["exposed_communication_seconds"])
    assert exposed["dp"] + exposed["pp"] < 0.05 * step

    # The first stage waits longer than the average one, and all the others wait for it.
    free = [f"cluster.inter_node_{key}" for key in ("gb_s=1e9", "ring_gb_s=1e9", "us=0")]
    unhindered = compile_program("bloom-176b", [f"out={out}", *free]).manifest["predicted"]
    assert unhindered["step_seconds"] > 0.93 * step
