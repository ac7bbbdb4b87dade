"""Every layout trains as the plain model does."""

import pytest

FAMILIES = ["llama", "gpt2", "bloom"]
EVERYTHING = "dp=2 tp=2 pp=2"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "layout",
    ["dp=1", "tp=2", "pp=2", "recompute=full", *(f"dp=2 zero={zero}" for zero in range(4))],
)
def test_each_pass_alone(family, out, name, layout):
    family(name).check(out, layout)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_all_passes_together(family, out, name, zero, recompute):
    family(name).check(out, EVERYTHING, f"zero={zero} recompute={recompute}")
