"""The activations that are really alive on a rank, with the sequence whole and split."""

import importlib

import pytest

from shardwright.compiler import compile_program
from tests.context.test_same_answer import GATHER, HEADS, RING, ways
from tests.support.live_bytes import LiveBytes
from tests.support.oracle import expand
from tests.support.ranks import run_program


def bytes_in_a_step(train):
    """Those that are alive when the second step begins, and the most within it."""
    [stage], found = importlib.import_module("stages").STAGES, []
    step = stage.step

    def measured(self, batch):
        live.reset_peak()
        before, result = live.current, step(self, batch)
        found.append((before, live.peak))
        return result

    stage.step = measured
    with LiveBytes() as live:
        train()
    return found[-1]


@pytest.mark.parametrize(
    ("spec", "heads", "way"),
    [
        ("llama", {"heads": 4, "kv_heads": 2}, HEADS),
        ("llama", {"heads": 3, "kv_heads": 3}, RING),
        ("bloom", {"heads": 3}, GATHER),
    ],
)
def test_two_ranks_nearly_halve_the_activations_as_planned(spec, heads, way, out):
    model = {"spec": spec, "args": {"layers": 4, "hidden": 96, **heads}}
    conf = {"model": model, "train": {"steps": 2, "seq_len": 256}, "out": str(out)}
    activations = []
    for cp in (1, 2):
        compiled = compile_program(conf, [*expand([f"cp={cp}"]), f"out={out}{cp}"])
        ranks = run_program(compiled.out, around=bytes_in_a_step, strict=False)
        activations.append(max(peak - before for before, peak in ranks))
    print(f"{activations[0]:,} bytes fall to {activations[1]:,}")
    assert ways(compiled) == way
    assert activations[0] >= 1.8 * activations[1]
    planned = compiled.manifest["stages"][0]["resident_bytes"]
    assert [peak for _, peak in ranks] == pytest.approx([planned] * 2, rel=0.05)
