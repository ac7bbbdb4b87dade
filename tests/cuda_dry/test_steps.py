"""Every stage of a program with all kinds of parallelism steps on CUDA with no host sync."""

import pytest
from transformers import BloomConfig, GPT2Config, LlamaConfig, MixtralConfig

from shardwright.compiler import compile_program
from shardwright.passes.schedule.orders import SCHEDULES
from tests.cuda_dry.dry import dry_run, peak_bytes
from tests.gpu.programs import PLANNED_LAYOUTS, compile_planned
from tests.support.oracle import overrides
from tests.support.ranks import RankFailure

SIZES = {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
MODELS = {
    "llama": LlamaConfig(**SIZES, num_key_value_heads=2, intermediate_size=96),
    "gpt2": GPT2Config(**SIZES, embd_pdrop=0.1, attn_pdrop=0.1, resid_pdrop=0.1),
    "bloom": BloomConfig(**SIZES),
}
MIXTRAL = MixtralConfig(**SIZES, num_key_value_heads=2, intermediate_size=96)
RANKS = {"first stage": 0, "last stage": 7}
ADAMW, ON_HOST = "aten._fused_adamw_", "host aten._fused_adamw_"
DISK = "disk read", "disk write"
NARROW = "precision=bf16 train.reduce_precision=bf16"
PROBES = "eval.fraction=0.1 debug.watch=[*.mlp] debug.detect_nan=true"


def compile_model(folder, model, *settings):
    {**MODELS, "mixtral": MIXTRAL}[model].save_pretrained(folder / "model")
    conf = {
        "model": {"hf": str(folder / "model"), "pretrained": False},
        "parallel": {"dp": 2, "tp": 2, "pp": 2},
        "train": {"seq_len": 16, "micro_batch": 2, "global_batch": 12},
        "cluster": {"device": "cuda"},
        "out": str(folder / "out"),
    }
    return compile_program(conf, overrides(folder / "out", *settings)).out


def assert_steps(out, *expected):
    for stage, rank in RANKS.items():
        assert {"c10d.send", "c10d.recv_", *expected} <= dry_run(out, rank), stage


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("model", MODELS)
def test_each_stage_steps(model, zero, recompute, tmp_path):
    assert_steps(compile_model(tmp_path, model, f"zero={zero} recompute={recompute}"), ADAMW)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule_steps_with_sequence_parallelism(schedule, tmp_path):
    out = compile_model(tmp_path, "gpt2", f"zero=3 schedule={schedule} sequence=true")
    assert_steps(out, ADAMW)


@pytest.mark.parametrize(
    "settings",
    [
        "precision=bf16 zero=1 train.reduce_precision=bf16 recompute=selective",
        "precision=fp16 zero=3 sequence=true memory.loss_chunk=5",
        "precision=bf16 data.mask_documents=true data.end_of_text=32 z_loss=0.1",
    ],
)
@pytest.mark.parametrize("model", MODELS)
def test_16_bit_steps(model, settings, tmp_path):
    assert_steps(compile_model(tmp_path, model, settings), ADAMW)


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("llama", "dp=4 tp=1 zero=3 zero_group=2 train.global_batch=16", [ADAMW]),
        ("llama", "dp=4 tp=1 zero=2 zero_group=2 train.global_batch=16 optimizer=cpu", [ON_HOST]),
        ("gpt2", "precision=fp16 zero=2 sequence=true optimizer=cpu", [ON_HOST]),
        ("llama", f"{NARROW} zero=1 optimizer=cpu params=cpu", [ON_HOST]),
        ("gpt2", f"{NARROW} zero=3 optimizer=nvme params=nvme", [ON_HOST, *DISK]),
        ("llama", "zero=1 params=cpu", [ADAMW]),
        ("llama", "precision=fp16 zero=3 params=cpu", [ADAMW]),
        ("gpt2", "precision=bf16 zero=3 params=nvme", [ADAMW, *DISK]),
        ("gpt2", "precision=bf16 activations=cpu", [ADAMW, "aten.set_"]),
        ("llama", "activations=nvme recompute=selective schedule=zbv", [ADAMW, *DISK]),
    ],
)
def test_offload_and_hybrid_sharding_step(model, settings, expected, tmp_path):
    assert_steps(compile_model(tmp_path, model, settings), *expected)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama", f"{PROBES} precision=fp16 zero=3 schedule=zbv optimizer.count_skipped=false"),
        ("gpt2", f"{PROBES} precision=bf16 zero=2 optimizer=cpu params=cpu"),
    ],
)
def test_evaluation_watch_and_detect_nan_step(model, settings, tmp_path):
    out = compile_model(tmp_path, model, settings, "train.global_batch=8")
    first, last = (dry_run(out, rank) for rank in RANKS.values())
    assert "aten.amax" in first & last and "aten.linalg_vector_norm" in first | last


@pytest.mark.parametrize(
    ("model", "settings", "kernel"),
    [
        ("llama", "precision=bf16 zero=3 sequence=true", "flash"),
        ("gpt2", "precision=fp16 recompute=full debug.detect_nan=true", "flash"),
    ],
)
def test_compiled_blocks_step(model, settings, kernel, tmp_path):
    out = compile_model(tmp_path, model, settings, "backend.compile=true train.global_batch=8")
    assert_steps(out, ADAMW, f"aten._scaled_dot_product_{kernel}_attention_backward")


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_steps_in_tf32(momentum, tmp_path):
    settings = f"optimizer.name=sgd optimizer.momentum={momentum} backend.tf32=true"
    assert_steps(compile_model(tmp_path, "llama", settings), "aten._fused_sgd_")


def test_messages_that_are_split_over_tp_step(tmp_path):
    """Three ranks do not divide a message, and with no ZeRO nothing else is gathered this way."""
    out = compile_model(tmp_path, "llama", "dp=1 tp=3 train.global_batch=6 precision=bf16")
    assert 'split_over="tp"' in "".join(path.read_text() for path in out.glob("stages/*.py"))
    for rank in (0, 5):
        assert {"c10d.send", "c10d.recv_", "c10d._allgather_base_"} <= dry_run(out, rank)


@pytest.mark.parametrize("layout", PLANNED_LAYOUTS)
def test_the_plan_for_a_gpu_is_within_5_percent_of_the_live_bytes(layout, tmp_path):
    """The programs whose peak `make test-gpu` reads from the allocator."""
    measured, planned = peak_bytes(compile_planned(tmp_path / "out", layout, "cuda"), rank=0)
    assert planned == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("file", "old", "new", "fault"),
    [
        ("lanes", "torch.cuda.set_stream(self._stream)", "pass", "not on its lane's stream"),
        ("lanes", "self._stream.wait_event(ready)", "pass", "may overtake"),
        ("lanes", "self._stream.synchronize()", "pass", "counts as done before"),
        ("lanes", "pin_memory=pinned", "pin_memory=False", "unpinned memory"),
        ("lanes", 'with sync("offload"):', "if True:", "host sync"),
        ("stores", "if values.is_cuda:", "if False:", "unpinned memory"),
    ],
)
def test_a_sabotaged_lane_fails(file, old, new, fault, tmp_path):
    out = compile_model(tmp_path, "llama", "precision=bf16 params=cpu")
    path = out / "runtime" / f"{file}.py"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(RankFailure, match=f"AssertionError: .*{fault}"):
        dry_run(out, RANKS["first stage"])


@pytest.mark.parametrize(
    ("sabotage", "fault"),
    [
        ("batch[0].ids.sum().item()", "host sync"),
        ("batch[0].ids + torch.arange(16)", "mixed devices"),
    ],
)
def test_a_sabotaged_program_fails(sabotage, fault, tmp_path):
    out = compile_model(tmp_path, "llama")
    with (out / "stages/__init__.py").open("a") as file:
        file.write(
            "import torch\n"
            "def sabotaged(self, batch, step=STAGES[0].step):\n"
            f"    {sabotage}\n"
            "    return step(self, batch)\n"
            "STAGES[0].step = sabotaged\n"
        )
    with pytest.raises(RankFailure, match=f"AssertionError: {fault}"):
        dry_run(out, RANKS["first stage"])
