"""What a run with adapters holds and sends, as measured on its ranks."""

import importlib
from unittest.mock import patch

import pytest
import torch.distributed as dist

from shardwright.compiler import compile_program
from tests.memory.test_plan import GPT, LLAMA, peak_in_a_step
from tests.support.live_bytes import LiveBytes
from tests.support.oracle import overrides
from tests.support.ranks import run_program
from tests.support.thorough import thorough

LORA = {"rank": 4}


def compile_adapted(model, out, layout):
    train = {"steps": 2, "seq_len": 64, "global_batch": 4}
    conf = {"model": {**model, "lora": LORA}, "train": train, "out": str(out)}
    return compile_program(conf, overrides(out, layout)).manifest


def held_and_summed(train):
    """The bytes that are alive before the last step, and the elements that the step reduces."""
    [stage], found = importlib.import_module("stages").STAGES, []
    step = stage.step

    def measured(self, batch):
        held = live.current
        with patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as reduce:
            result = step(self, batch)
        found.append((held, sum(call.args[0].numel() for call in reduce.call_args_list)))
        return result

    stage.step = measured
    with LiveBytes() as live:
        train()
    return found[-1]


def test_only_adapters_have_a_gradient_moments_a_master_or_a_reduction(out):
    manifest = compile_adapted(LLAMA, out, "dp=2 precision=bf16 train.seq_len=8")
    trained = manifest["trained_parameters"]
    frozen = manifest["parameters"] - trained
    for held, summed in run_program(out, around=held_and_summed, strict=False):
        # A trained weight has 2 bytes, and 4 each for its master, its gradient and two moments.
        assert held == pytest.approx(2 * frozen + 18 * trained, rel=0.02)
        assert summed == pytest.approx(trained, abs=8)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (LLAMA, "dp=2 zero=2 precision=bf16 train.seq_len=8"),
        thorough(LLAMA, ""),
        thorough(LLAMA, "dp=2 zero=3 recompute=full precision=bf16 train.seq_len=8"),
        thorough(GPT, "tp=2 sequence=true model.lora.dropout=0.1"),
        thorough(LLAMA, "pp=2 schedule=zero_bubble model.lora.targets=[layers.3]"),
        thorough(LLAMA, "cp=2 optimizer=cpu params=cpu"),
    ],
    ids=lambda value: value["spec"] if isinstance(value, dict) else value,
)
def test_the_planned_peak_is_within_5_percent(model, layout, out):
    manifest = compile_adapted(model, out, layout)
    ranks_in_a_stage = manifest["world_size"] // len(manifest["stages"])
    for rank, measured in run_program(out, around=peak_in_a_step, strict=False):
        planned = manifest["stages"][rank // ranks_in_a_stage]["resident_bytes"]
        assert planned == pytest.approx(measured, rel=0.05)
