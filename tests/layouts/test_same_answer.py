"""Every layout trains as the plain model does."""

import itertools

import pytest

from tests.support.thorough import thorough

FAMILIES = ["llama", "gpt2", "bloom"]
EVERYTHING = "dp=2 tp=2 pp=2"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "layout",
    ["dp=1", "tp=2", "pp=2", "recompute=full", *(f"dp=2 zero={zero}" for zero in range(4))],
)
def test_each_pass_alone(family, out, name, layout):
    family(name).check(out, layout)


def combinations():
    """All of them. The families take turns at the one case of each setting that always runs."""
    for turn, setting in enumerate(itertools.product(range(4), ["none", "full"])):
        for index, name in enumerate(FAMILIES):
            yield (name, *setting) if index == turn % len(FAMILIES) else thorough(name, *setting)


@pytest.mark.parametrize("name, zero, recompute", list(combinations()))
def test_all_passes_together(family, out, name, zero, recompute):
    family(name).check(out, EVERYTHING, f"zero={zero} recompute={recompute}")
