"""The batch, clipping and precision."""

from shardwright.compiler.config.keys import default_of, spell
from shardwright.compiler.importers.translation import (
    Formula,
    Translation,
    Verdict,
    count,
    number,
    switch,
    whole,
    word,
)

_GLOBAL, _MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_DTYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "bfp16": "bf16",
}
_DYNAMIC = {
    "loss_scale_window": ("window", count, 1000),
    "hysteresis": ("hysteresis", count, 2),
    "min_loss_scale": ("min", number, 1),
}


def translate_batch(source: Translation) -> None:
    batch = source.copy(_GLOBAL, "train.global_batch", count)
    micro = source.copy(_MICRO, "train.micro_batch", count)
    accumulation = source.get(_ACCUMULATION, count)
    if batch and micro and accumulation:
        if batch % (micro * accumulation):
            message = f"`{_GLOBAL}` ({batch}) is not a multiple of {micro} * {accumulation}"
            help = f"it is `{_MICRO}` * `{_ACCUMULATION}` * the data-parallel ranks"
            raise source.error(message, _GLOBAL, help)
        note = "the three batch keys fix it; at another dp the global batch stays"
        source.put("parallel.dp", batch // (micro * accumulation), _ACCUMULATION, note=note)
    else:
        alone = (_GLOBAL in source) != (_MICRO in source)
        source.copy(_ACCUMULATION, "train.accumulation_steps", count, 1 if alone else None)
        source.record(Verdict.OPEN, "the world size", "set parallel.dp")
    if _GLOBAL not in source and _MICRO not in source:
        source.leave(_MICRO, "train.micro_batch")

    name = "gradient_clipping"
    if source.is_open(name):
        source.leave(name, "train.grad_clip", 1.0)
    else:
        note = "" if name in source else "DeepSpeed up to 0.19.2 does not clip: for that, null"
        source.put("train.grad_clip", source.get(name, number, 1.0) or None, name, note=note)


def translate_precision(source: Translation) -> None:
    sections = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16"}
    switches = {f"{section}.enabled": dtype for section, dtype in sections.items()}
    on = [name for name in switches if source.get(name, switch)]
    if len({switches[name] for name in on}) > 1:
        raise source.error("fp16 and bf16 are both enabled", on[-1], "turn one off")
    precision = switches[on[0]] if on else None
    if source.get("torch_autocast.enabled", switch) and not on:
        precision, on = (
            source.get("torch_autocast.dtype", _dtype, "fp16"),
            ["torch_autocast.enabled", "torch_autocast.dtype"],
        )
    open_ones = [name for name in switches if source.is_open(name)]
    if precision:
        source.put("train.precision", precision, *on)
        source.skip(f"{precision} is on", *open_ones)
    elif open_ones:
        for name in open_ones:
            source.leave(name, "train.precision", "fp32")
    else:
        source.put("train.precision", "fp32", "the precision", *switches)

    name = "communication_data_type"
    exchanged = source.get(name, _dtype, precision if "torch_autocast.enabled" not in on else None)
    if exchanged in ("fp32", precision) and exchanged:
        source.put("train.reduce_precision", exchanged, name)
    elif open_ones and not precision:
        source.put("train.reduce_precision", Formula("train.precision"), name)
    elif name in source:
        source.refuse(name, "gradients are exchanged in fp32 or in train.precision")
    source.expect("data_types.grad_accum_dtype", _dtype, "fp32", "gradients add up in fp32")

    if precision == "fp16" or (not precision and source.is_open("fp16.enabled")):
        _translate_scaling(source, is_certain=bool(precision))
    else:
        source.skip("fp16 is off", *source.unsettled("fp16."))


def _translate_scaling(source: Translation, *, is_certain: bool) -> None:
    settings = _loss_scale(source)
    settings["optimizer.count_skipped"] = False, "an overflow holds the schedule"
    for key, (value, name) in settings.items():
        if not is_certain and value != (ours := default_of(key)):
            value = Formula(f"when:{Formula('train.precision')},fp16,{spell(value)},{spell(ours)}")
        source.put(key, value, name)
    scale_keys = {f"fp16.{name}" for name in ("initial_scale_power", *_DYNAMIC)}
    source.skip("it is taken as unset", *filter(source.is_open, source.unsettled("fp16.")))
    source.skip("the scale is fixed", *filter(scale_keys.__contains__, source.unsettled()))
    reason = "hysteresis is restored only when the scale grows"
    source.expect("fp16.consecutive_hysteresis", switch, False, reason)


def _loss_scale(source: Translation) -> dict[str, tuple[object, str]]:
    """Our settings, each with its value and the key that it comes from."""
    fixed, power = "fp16.loss_scale", "fp16.initial_scale_power"
    if scale := source.get(fixed, number):
        found: dict[str, tuple[object, str]] = {
            "initial": (scale, fixed),
            "dynamic": (False, fixed),
        }
    else:
        found = {
            "dynamic": (True, fixed),
            "initial": (2 ** min(source.get(power, whole, 16), 128), power),
        }
        for name, (key, kind, default) in _DYNAMIC.items():
            found[key] = source.get(f"fp16.{name}", kind, default), f"fp16.{name}"
        if found["min"][0] == 0:
            found["min"] = 2.0**-24, "fp16.min_loss_scale"  # Ours must be above 0.
    return {f"train.loss_scale.{key}": pair for key, pair in found.items()}


def _dtype(value: object) -> str:
    name = word(value).removeprefix("torch.")
    if (name := _DTYPES.get(name, name)) not in _DTYPES.values():
        raise ValueError("fp32, fp16 or bf16")
    return name
