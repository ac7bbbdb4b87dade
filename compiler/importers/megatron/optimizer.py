"""The update rule and the schedule. Megatron-LM counts its schedule in samples."""

from shardwright.compiler.importers.megatron.flags import choose, copy, spelled
from shardwright.compiler.importers.megatron.muon import translate_muon
from shardwright.compiler.importers.translation import (
    REQUIRED,
    Translation,
    number,
    whole,
    word,
)

_RULES = {"adam": "adamw", "sgd": "sgd", "muon": "muon", "dist_muon": "muon"}
_SCHEDULES = {
    "constant": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "inverse-square-root": "inverse_sqrt",
    "wsd": "wsd",
}
_COOLDOWNS = {
    "linear": "linear",
    "cosine": "cosine",
    "exponential": "exponential",
    "minus_sqrt": "sqrt",
}


def translate_optimizer(source: Translation, batch: int | None) -> None:
    rule = choose(source, "--optimizer", "optimizer.name", _RULES, "adam")
    betas = {"--adam-beta1": 0.9, "--adam-beta2": 0.999}
    if rule == "sgd":
        copy(source, "--sgd-momentum", "optimizer.momentum", number, 0.9)
        source.skip("the optimizer is SGD", *betas, "--adam-eps")
    else:
        values = [source.get(name, number, default) for name, default in betas.items()]
        source.put("optimizer.betas", values, *betas)
        for name in filter(source.is_open, betas):
            source.leave(name, "optimizer.betas", REQUIRED)
        copy(source, "--adam-eps", "optimizer.eps", number, 1e-8)
        source.skip("the optimizer is not SGD", "--sgd-momentum")
    copy(source, "--weight-decay", "optimizer.weight_decay", number, 0.01)
    if rule == "muon":
        translate_muon(source)
    else:
        source.skip("the optimizer is not Muon", *source.unsettled("--muon-"))
    source.expect("--weight-decay-incr-style", word, "constant", "weight decay is constant")
    copy(source, "--lr", "optimizer.lr", number, REQUIRED)
    _translate_schedule(source, batch)


def _translate_schedule(source: Translation, batch: int | None) -> None:
    schedule = choose(source, "--lr-decay-style", "optimizer.schedule", _SCHEDULES, "linear")
    lag = "update n has the rate of step n - 1"
    source.put("optimizer.warmup_delay", 1, lag)
    copy(source, "--lr-warmup-init", "optimizer.warmup_start_lr", number)

    length = spelled(source, "--lr-decay-iters", "--lr-decay-samples")
    if (
        length not in source
        and "--train-iters" not in source
        and _ends_within_a_step(source, batch)
    ):
        length = "--train-samples"
    if schedule == "constant":
        source.skip(
            "the rate does not decay", "--min-lr", *[length] * (length != "--train-samples")
        )
    else:
        source.put("optimizer.decay_delay", 1, lag)
        copy(source, "--min-lr", "optimizer.min_lr", number)
        _copy_steps(source, length, "optimizer.decay_steps", batch)
    _translate_warmup(source, length, batch)

    cooldown = spelled(source, "--lr-wsd-decay-iters", "--lr-wsd-decay-samples")
    if schedule == "wsd":
        choose(
            source, "--lr-wsd-decay-style", "optimizer.cooldown_curve", _COOLDOWNS, "exponential"
        )
        _copy_steps(source, cooldown, "optimizer.cooldown_steps", batch)
        if cooldown not in source:
            source.leave(cooldown, "optimizer.cooldown_steps", REQUIRED)
    else:
        source.skip("the schedule is not WSD", cooldown, "--lr-wsd-decay-style")
    warms_up = any(map(source.settings.get, ("optimizer.warmup_steps", "optimizer.warmup_ratio")))
    if schedule == "inverse_sqrt" and batch and not warms_up:
        note = "with no warm-up, their rate falls from the first sample"
        source.put("optimizer.warmup_steps", 1 / batch, "--lr-decay-style", note=note)
        source.settings.pop("optimizer.warmup_start_lr", None)
        source.put("optimizer.warmup_start_ratio", 1, "--lr-decay-style")


def _ends_within_a_step(source: Translation, batch: int | None) -> bool:
    """Whether `--train-samples` may give the schedule a length other than `train.steps`."""
    steps = _steps(source, "--train-samples", batch)
    return "--train-samples" in source and not isinstance(steps, int)


def _translate_warmup(source: Translation, length: str, batch: int | None) -> None:
    key, part = "optimizer.warmup_steps", spelled(source, "--lr-warmup-fraction", "--warmup")
    name = spelled(source, "--lr-warmup-iters", "--lr-warmup-samples")
    if part not in source:
        _copy_steps(source, name, key, batch)
        return
    if source.get(name, whole):
        raise source.error(f"`{part}` and `{name}` both give the warm-up", name, "keep one")
    source.skip(f"`{part}` gives the warm-up", name)
    fraction = source.get(part, number)
    if fraction == 0:
        source.put(key, 0, part)
    elif fraction is not None and length not in source:
        source.put("optimizer.warmup_ratio", fraction, part)
        source.put("optimizer.round_warmup", False, part)
    elif fraction is not None and (steps := _steps(source, length, batch)):
        source.put(key, fraction * steps, part)
    else:
        source.leave(part, key, REQUIRED)


def _copy_steps(source: Translation, name: str, key: str, batch: int | None) -> None:
    if (steps := _steps(source, name, batch)) is not None:
        source.put(key, steps, name)
    elif name in source:
        source.leave(name, key, REQUIRED)


def _steps(source: Translation, name: str, batch: int | None) -> float | None:
    value = source.get(name, whole)
    if not (value and name.endswith("-samples")):
        return value
    return None if batch is None else value / batch if value % batch else value // batch
