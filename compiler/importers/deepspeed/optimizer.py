"""`optimizer` and `scheduler`."""

from typing import Any

from shardwright.compiler.importers.translation import (
    REQUIRED,
    Translation,
    Verdict,
    count,
    number,
    switch,
    whole,
    word,
)

_OPTIONS, _SCHEDULE = "optimizer.params.", "scheduler.params."
_TRAINER_RATE = 5e-5
"""What the Hugging Face Trainer puts for "auto" unless it is told otherwise."""
_MUON_RATE, _BESIDE_MUON = 0.02, 3e-4
"""Their rates for Muon, and for Adam beside it, where none is given."""
_OWN_RATES = (_OPTIONS + "muon_lr", _OPTIONS + "adam_lr")

_SCHEDULERS = {
    # Our schedule, and the steps by which their decay lags.
    "warmuplr": ("constant", 0),
    "warmupdecaylr": ("linear", 2),
    "warmupcosinelr": ("cosine", 1),
}
_WARMUP_DELAYS = {"log": 1, "linear": 2}
"""Update n has their step n - 2, and the logarithm is of one more than that."""


def translate_optimizer(source: Translation) -> None:
    if source.unsettled("optimizer."):
        _translate_rule(source)
    else:
        detail = "the training script makes it; set optimizer.name, lr, betas and weight_decay"
        source.record(Verdict.OPEN, "the optimizer", detail)
    if source.unsettled("scheduler."):
        _translate_scheduler(source)
    else:
        detail = "the rate is constant; if the training script has one, set optimizer.schedule"
        source.record(Verdict.OPEN, "the scheduler", detail)


def _translate_rule(source: Translation) -> None:
    kind, mode, uses_torch = "optimizer.type", _OPTIONS + "adam_w_mode", _OPTIONS + "torch_adam"
    rule, decay = source.get(kind, word), 0.0
    usual = _BESIDE_MUON if rule == "muon" else 1e-3
    source.copy(_OPTIONS + "lr", "optimizer.lr", number, usual, if_open=_TRAINER_RATE)
    if rule in ("adam", "adamw"):
        rule = "adamw" if rule == "adamw" or source.get(mode, switch, True) else "adam"
        source.put("optimizer.name", rule, kind, mode)
        if source.get(uses_torch, switch) and rule == "adamw":
            decay = 0.01
        source.skip("it picks a kernel and its defaults", uses_torch)
        source.copy(
            _OPTIONS + "betas", "optimizer.betas", _pair, [0.9, 0.999], if_open=[0.9, 0.999]
        )
        source.copy(_OPTIONS + "eps", "optimizer.eps", number, 1e-8, if_open=1e-8)
        source.expect(_OPTIONS + "bias_correction", switch, True, "Adam's bias is always corrected")
        source.expect(_OPTIONS + "amsgrad", switch, False, "there is no AMSGrad")
    elif rule == "sgd":
        source.put("optimizer.name", rule, kind)
        source.copy(_OPTIONS + "momentum", "optimizer.momentum", number)
        source.expect(_OPTIONS + "nesterov", switch, False, "there is no Nesterov momentum")
        source.expect(_OPTIONS + "dampening", number, 0, "there is no dampening")
    elif rule == "muon":
        source.put("optimizer.name", rule, kind)
        _translate_muon(source)
    elif rule is None:
        source.leave(kind, "optimizer.name", REQUIRED)
    else:
        source.refuse(
            kind, f"there is no {source.values[kind]} optimizer", instead="optimizer.name"
        )
    source.copy(_OPTIONS + "weight_decay", "optimizer.weight_decay", number, decay, if_open=0.0)
    source.put("optimizer.weight_decay_on", "all", "biases and norms decay too")


def _translate_muon(source: Translation) -> None:
    source.copy(_OPTIONS + "momentum", "optimizer.momentum", number, 0.95)
    source.copy(_OPTIONS + "betas", "optimizer.betas", _pair, [0.9, 0.95], if_open=[0.9, 0.999])
    source.copy(_OPTIONS + "eps", "optimizer.eps", number, 1e-10, if_open=1e-8)
    source.skip("both methods make the same iteration", _OPTIONS + "ns_method")
    source.expect(_OPTIONS + "per_head_muon", switch, False, "a matrix is orthogonalised whole")
    _translate_own_rates(source)


def _translate_own_rates(source: Translation) -> None:
    key, shared, (muon, adam) = "optimizer.muon_lr_scale", _OPTIONS + "lr", _OWN_RATES
    if shared in source and muon not in source and adam not in source:
        return
    if adam in source:
        source.forget(shared)
        source.skip(f"`{adam}` replaces it for Adam", shared)
        source.copy(adam, "optimizer.lr", number, if_open=REQUIRED)

    def rate(own: str, usual: float) -> float | None:
        name = own if own in source else shared
        return source.get(name, number) if name in source else usual

    if (ours := rate(muon, _MUON_RATE)) and (beside := rate(adam, _BESIDE_MUON)):
        source.put(key, ours / beside, muon, note="Muon's rate over Adam's")
    else:
        source.leave(muon, key, REQUIRED)


def _translate_scheduler(source: Translation) -> None:
    kind = "scheduler.type"
    if source.get(kind, word) not in _SCHEDULERS:
        reason = "only WarmupLR, WarmupDecayLR and WarmupCosineLR are translated"
        source.refuse(kind, reason, instead="optimizer.schedule")
        for name in source.unsettled(_SCHEDULE):
            source.refuse(name, f"see {kind}")
        return
    schedule, decay_delay = _SCHEDULERS[source.get(kind, word)]
    source.put("optimizer.schedule", schedule, kind)
    name = _SCHEDULE + "warmup_type"
    curve = "linear" if source.get(name, word) == "linear" else "log"  # They take any other as log.
    source.put("optimizer.warmup_curve", curve, name)
    source.put("optimizer.warmup_delay", _WARMUP_DELAYS[curve], kind)
    name = _SCHEDULE + "warmup_num_steps"
    warmup = source.copy(name, "optimizer.warmup_steps", lambda value: max(2, whole(value)), 1000)
    source.expect(_SCHEDULE + "last_batch_iteration", number, -1, "a schedule starts at step 1")
    if decay_delay:
        source.put("optimizer.decay_delay", decay_delay, kind)
        _translate_length(source, warmup)
    if schedule == "cosine":
        _translate_ratios(source)
    else:
        _translate_rates(source, decays=bool(decay_delay))


def _translate_length(source: Translation, warmup: int | None) -> None:
    name = _SCHEDULE + "total_num_steps"
    if (steps := source.get(name, count)) is None:
        source.leave(name, "train.steps")
        return
    source.put("optimizer.decay_steps", steps, name)
    source.put("train.steps", steps, name)
    if warmup and steps <= warmup:
        source.refuse(name, "it leaves no step to decay in, so the rate falls one step later")


def _translate_rates(source: Translation, *, decays: bool) -> None:
    rate, highest, lowest = (
        _OPTIONS + "lr",
        _SCHEDULE + "warmup_max_lr",
        _SCHEDULE + "warmup_min_lr",
    )
    if (highest in source or decays) and source.settings.pop("optimizer.muon_lr_scale", None):
        for name in _OWN_RATES:
            source.forget(name)
        source.skip("the scheduler gives Muon and Adam one rate", *_OWN_RATES)
    if source.is_open(highest):  # The Trainer gives both the same value.
        source.leave(highest, "optimizer.lr", source.settings.get("optimizer.lr", _TRAINER_RATE))
    elif (peak := source.get(highest, number, 1e-3 if decays else None)) is not None:
        if peak != source.settings.get("optimizer.lr") or source.is_open(rate):
            source.forget(rate)
            source.skip(f"the scheduler replaces it with `{highest}`", rate)
        source.put("optimizer.lr", peak, highest)
    floor = source.get(lowest, number, 0.0)
    if source.is_open(lowest):
        source.record(
            Verdict.TRANSLATED, lowest, 'optimizer.warmup_start_lr=0 (as "auto" always is)'
        )
        return
    source.put("optimizer.warmup_start_lr", floor, lowest)
    if decays and floor:
        source.put("optimizer.min_lr", floor, lowest)


def _translate_ratios(source: Translation) -> None:
    """They are shares of the optimizer's rate, and must follow an override of it."""
    name = _SCHEDULE + "warmup_min_ratio"
    source.put("optimizer.warmup_start_ratio", start := source.get(name, number, 0.0), name)
    if start:
        source.put("optimizer.first_lr", 0.0, name)
    name = _SCHEDULE + "cos_min_ratio"
    source.put("optimizer.min_lr_ratio", source.get(name, number, 1e-4), name)


def _pair(value: Any) -> list[float]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("a list of two numbers")
    return [number(item) for item in value]
