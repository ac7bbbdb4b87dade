"""The batch, the run's length and precision."""

from shardwright.compiler.importers.megatron.flags import copy, is_on, spelled
from shardwright.compiler.importers.translation import (
    REQUIRED,
    Translation,
    count,
    number,
    whole,
)

_LOSS_SCALE = (
    ("--initial-loss-scale", "initial", number, 2**32),
    ("--min-loss-scale", "min", number, 1),
    ("--loss-scale-window", "window", count, 1000),
    ("--hysteresis", "hysteresis", count, 2),
)


def translate_step(source: Translation) -> int | None:
    """Returns the samples in a step, if they are known."""
    length = spelled(source, "--seq-length", "--encoder-seq-length")
    copy(source, length, "train.seq_len", count, REQUIRED)
    micro = copy(source, "--micro-batch-size", "train.micro_batch", count, REQUIRED)
    batch = copy(source, name := "--global-batch-size", "train.global_batch", count)
    if name not in source:
        source.put("train.accumulation_steps", 1, name)
        ranks = source.settings.get("parallel.dp")
        batch = micro * ranks if micro and ranks else None

    if "--train-iters" in source or (name := "--train-samples") not in source:
        copy(source, "--train-iters", "train.steps", count, REQUIRED)
    elif batch and (samples := source.get(name, count)):
        source.put("train.steps", samples // batch, name)
    else:
        source.leave(name, "train.steps", REQUIRED)

    copy(source, "--seed", "train.seed", whole, 1234)
    if source.get(name := "--clip-grad", number) == 0:
        source.put("train.grad_clip", None, name)
    else:
        copy(source, name, "train.grad_clip", number, 1.0)
    _translate_precision(source)
    return batch


def _translate_precision(source: Translation) -> None:
    key, exchange = "train.precision", "train.reduce_precision"
    in_fp32, in_bf16 = "--accumulate-allreduce-grads-in-fp32", "--grad-reduce-in-bf16"
    if is_on(source, "--fp16") and is_on(source, "--bf16"):
        raise source.error("--fp16 and --bf16 are both given", "--bf16", "keep one")
    if is_on(source, "--bf16"):
        source.put(key, "bf16", "--bf16")
        is_narrow = is_on(source, in_bf16) and not is_on(source, in_fp32)
        source.put(exchange, "bf16" if is_narrow else "fp32", in_bf16, in_fp32)
    elif "--fp16" in source:
        source.put(key, "fp16", "--fp16")
        source.put(exchange, "fp32" if is_on(source, in_fp32) else "fp16", in_fp32)
        source.put("optimizer.count_skipped", False, "an overflow holds the schedule")
        if source.get(name := "--loss-scale", number) or source.is_open(name):
            copy(source, name, "train.loss_scale.initial", number)
            source.put("train.loss_scale.dynamic", False, name)
        else:
            for name, setting, kind, default in _LOSS_SCALE:
                copy(source, name, f"train.loss_scale.{setting}", kind, default)
    else:
        source.put(key, "fp32", "the precision")
    idle = {in_fp32, in_bf16, "--loss-scale", *(name for name, *_ in _LOSS_SCALE)}
    source.skip(
        "it has no effect in this precision or scaling",
        *filter(idle.__contains__, source.unsettled()),
    )
