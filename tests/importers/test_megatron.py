import json
import math
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from shardwright.backends.runtime.schedule import learning_rate
from shardwright.backends.runtime.settings import flatten
from shardwright.compiler import compile_program
from shardwright.compiler.cli import main
from shardwright.compiler.config import load_configs
from shardwright.compiler.config.keys import default_of
from shardwright.compiler.dsl import build_model
from shardwright.ir.diagnostics import UserError
from tests.support.oracle import module_case, randomize
from tests.support.ranks import run_program

SMALL = (
    "torchrun --nproc-per-node 2 pretrain_gpt.py --num-layers 2 --hidden-size 16 "
    "--num-attention-heads 4 --seq-length 12 --max-position-embeddings 12 --vocab-size 101 "
    "--micro-batch-size 2 --lr 8 --mock-data "
)

SCRIPT = """#!/bin/bash
#SBATCH --nodes=4
set -euo pipefail
GPUS=8; TP=${TP:-2}
SIZE=7b
case $SIZE in 1b) LAYERS=16 ;; 7b|8b) LAYERS=32 ;; *) exit 1 ;; esac
MODEL=(
    --num-layers $LAYERS  # it's deep
    --hidden-size $((LAYERS * 128)) --num-attention-heads 32 --num-query-groups 8
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --seq-length 4096 --max-position-embeddings 4096 --vocab-size 32000
)
LAYOUT="--tensor-model-parallel-size $TP --pipeline-model-parallel-size 4 \\
    --num-layers-per-virtual-pipeline-stage 2 --use-distributed-optimizer"
[ $TP -gt 1 ] && LAYOUT+=" --sequence-parallel"
if [ ! -d /data ]; then echo missing; exit 1; fi
touch ran-$(touch ran)
CMD="torchrun --nnodes $SLURM_NNODES --nproc_per_node=$GPUS pretrain_gpt.py ${MODEL[@]} $LAYOUT"
srun bash -c "$CMD --micro-batch-size 1 --train-samples 4000 --lr=3e-4 --bf16 --qk-layernorm \\
    --data-path 0.3 '/data/é a' 0.7 /data/b --split 98,2,0 --save-interval 50" 2>&1 | tee log
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_launch_script(imported, line_end):
    result = imported(SCRIPT.replace("\n", line_end).encode("utf-8-sig"))
    config = result.load().config
    arguments, parallel = config.model.args, config.parallel
    assert (arguments["layers"], arguments["hidden"], arguments["vocab_multiple"]) == (
        32,
        4096,
        256,
    )
    assert (arguments["dropout"], arguments["tied"], arguments["bias"]) == (0.1, True, False)
    assert "kv_heads" not in arguments
    assert (parallel.dp, parallel.tp, parallel.pp, parallel.zero) == (4, 2, 4, 1)
    assert (parallel.schedule, parallel.chunks, parallel.sequence) == ("interleaved", 4, True)
    assert (config.train.steps, config.train.seed, config.optimizer.weight_decay) == (
        1000,
        1234,
        0.01,
    )
    assert (config.data.path, config.data.weights) == (["/data/é a", "/data/b"], [0.3, 0.7])
    assert (config.eval.fraction, config.eval.every, config.checkpoint.every) == (0.02, 1000, 50)
    assert result.unsupported == {"--qk-layernorm"}
    assert not list(Path().glob("ran*"))


def test_what_cannot_be_known_must_be_supplied(imported):
    script = "[ -d /x ] && MORE=--fp16\n" + SMALL.replace("--mock-data", "--data-path $1/a")
    result = imported(script + "--train-iters $STEPS $MORE")
    assert {
        "--data-path",
        "--train-iters",
        "$MORE (line 1 gives it --fp16 or nothing)",
    } <= result.open
    with pytest.raises(UserError, match=r"`data\.path` has no value"):
        result.load("train.steps=5")
    assert main(["import", "source", "--var", "STEPS=7", "--", "/${x}"]) == 0
    config = load_configs("model.yaml")[0].config
    assert (config.train.steps, config.data.path) == (7, "/${x}/a")


ITERS, SQRT = "--train-iters 5 ", "--lr-decay-style inverse-square-root"


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--train-iters 4", [8, 6, 4, 2]),
        (ITERS + "--lr-warmup-iters 2 --lr-warmup-init 2 --lr-decay-iters 4", [2, 5, 8, 4, 0, 0]),
        (ITERS + "--lr-warmup-fraction 0.5 --min-lr 3", [0, 3.2, 6.4, 7, 5]),
        ("--train-samples 22 --lr-warmup-samples 6", [0, 16 / 3, 7, 5, 3]),
        ("--train-iters 3 --lr-decay-style cosine", [8, 6, 2]),
        (ITERS + SQRT + " --lr-warmup-iters 1", [0, 8, 8 / math.sqrt(2), 8 / math.sqrt(3), 4]),
        (ITERS + SQRT + " --lr-decay-iters 2", [8, 4, math.sqrt(8), 0]),
        (ITERS + "--lr-decay-style WSD --lr-wsd-decay-iters 2", [8, 8, 8, 8, 8 * (2**0.5 - 1)]),
    ],
)
def test_rates(imported, flags, rates):
    settings = asdict(imported(SMALL + flags).load().config)
    assert [learning_rate(n + 1, settings) for n in range(len(rates))] == pytest.approx(rates)


@pytest.mark.parametrize("length", ["--train-iters 50", "--train-samples 200"])
def test_a_warm_up_fraction_follows_the_runs_length(imported, length):
    settings = asdict(imported(f"{SMALL} {length} --lr-warmup-fraction 0.5").load().config)
    settings["train"]["steps"] = 5  # As epochs or an override set it at launch.
    assert [learning_rate(n + 1, settings) for n in range(5)] == pytest.approx(
        [0, 3.2, 6.4, 6.4, 3.2]
    )


@pytest.mark.parametrize(
    ("override", "dropped"),
    [
        ("optimizer.warmup_ratio=0.5", {"optimizer.warmup_steps": 0}),
        ("optimizer.min_lr_ratio=0.5", {"optimizer.min_lr": 0}),
        ("optimizer.schedule=constant", {"optimizer.decay_delay": 0, "optimizer.min_lr": 0}),
        ("optimizer.name=sgd", {"optimizer.betas": list(default_of("optimizer.betas"))}),
        ("eval.path=source", {"eval.fraction": None, "eval.every": 1000}),
        ("eval.fraction=null", {"eval.every": None}),
        ("data.dataset={_target_:a.B}", {"data.path": None}),
        ("train.loss_scale.dynamic=false", {"train.loss_scale.min": 1}),
    ],
)
def test_the_command_line_wins_over_what_was_imported(imported, override, dropped):
    flags = "--data-path a --train-iters $N --lr-warmup-iters 2 --min-lr 1 --adam-beta1 0.5 "
    result = imported(SMALL.replace("--mock-data", flags + "--fp16 --min-loss-scale 4"))
    settings = flatten(
        json.loads(json.dumps(asdict(result.load("train.epochs=1", override).config)))
    )
    assert settings.items() >= dropped.items()


def test_boards(imported):
    result = imported(SMALL + ITERS + "--wandb-project p --wandb-exp-name n --tensorboard-dir $D")
    monitor = result.load().config.monitor
    assert (monitor.wandb, monitor.tensorboard) == ("p", True)
    assert "--wandb-exp-name" in result.open


def test_swiglus_default_size_may_round_to_nothing():
    with pytest.raises(UserError, match="--ffn-hidden-size"):
        build_model("megatron", {"hidden": 16, "heads": 4, "activation": "swiglu"})


SIZES = {"vocab": 128, "layers": 2, "hidden": 16, "heads": 4, "ffn": 24, "kv_heads": 2}
LIKE_LLAMA = {"activation": "swiglu", "position": "rotary", "rms_norm": True, "bias": False}
NO_DROPOUT = {"dropout": 0, "attention_dropout": 0}


def test_the_model_with_llamas_options_is_llama():
    llama = randomize(build_model("llama", SIZES | {"tied": True}))
    ours = build_model("megatron", SIZES | LIKE_LLAMA | NO_DROPOUT)
    with torch.no_grad():
        for mine, theirs in zip(ours.parameters(), llama.parameters(), strict=True):
            mine.copy_(theirs)
    ids = torch.randint(128, (2, 6))
    torch.testing.assert_close(ours(ids), llama(ids))


def test_the_model_trains_in_a_split_layout(tmp_path, out):
    arguments = SIZES | NO_DROPOUT | {"vocab": 101, "activation": "gelu_tanh", "head_size": 6}
    model = {"spec": "megatron", "args": arguments}
    module_case(tmp_path, build_model("megatron", arguments), model).check(out, "tp=2 pp=2")


def test_overflows_hold_the_schedule_also_across_a_restart(imported, out):
    flags = (
        "--train-iters 8 --fp16 --initial-loss-scale 2e6 --hysteresis 1 --lr 0.8 --optimizer sgd"
    )
    overrides = ["parallel.dp=1", "optimizer.momentum=0", f"out={out}"]
    compile_program(imported(SMALL + flags).path, overrides)
    run_program(out, "--stop-after", 6)
    run_program(out)
    lines = [json.loads(line) for line in (out / "run/metrics.jsonl").read_text().splitlines()]
    rates = [line["lr"] for line in lines if not line.get("skipped")]
    assert 2 < len(rates) < 8
    assert rates == pytest.approx([0.8 - 0.1 * n for n in range(len(rates))])
