"""The optimizer's settings, all of which can be changed at launch."""

from collections.abc import Mapping
from typing import Any

from .errors import UsageError
from .kinds import (
    BELOW_ONE,
    NON_NEGATIVE,
    PATH,
    POSITIVE,
    SWITCH,
    Kind,
    choice,
    is_list,
    number,
    optional,
    whole,
)
from .modes import USED_ONLY_BY
from .schedule import CURVES, SCHEDULES, WARMUPS, lowest_rate


def _is_group(group: Any) -> bool:
    fields = {"match": PATH, "lr_scale": NON_NEGATIVE, "weight_decay": optional(NON_NEGATIVE)}
    return (
        isinstance(group, dict)
        and "match" in group
        and all(key in fields and fields[key].accepts(value) for key, value in group.items())
    )


_SHARE = optional(number("from 0 to 1", lambda v: 0 <= v <= 1))

OPTIMIZER_SETTINGS = {
    "optimizer.name": choice("adamw", "adam", "sgd"),
    "optimizer.lr": NON_NEGATIVE,
    "optimizer.betas": Kind(
        "two numbers from 0 and below 1, such as [0.9,0.95]",
        lambda v: is_list(v, BELOW_ONE.accepts) and len(v) == 2,
    ),
    "optimizer.eps": POSITIVE,
    "optimizer.momentum": BELOW_ONE,
    "optimizer.weight_decay": NON_NEGATIVE,
    "optimizer.weight_decay_on": choice("matrices", "all"),
    "optimizer.schedule": choice(*SCHEDULES),
    "optimizer.warmup_steps": NON_NEGATIVE,
    "optimizer.warmup_ratio": _SHARE,
    "optimizer.round_warmup": SWITCH,
    "optimizer.warmup_curve": choice(*WARMUPS),
    "optimizer.warmup_start_lr": NON_NEGATIVE,
    "optimizer.warmup_start_ratio": optional(NON_NEGATIVE),
    "optimizer.warmup_delay": whole(0),
    "optimizer.decay_steps": optional(POSITIVE),
    "optimizer.decay_delay": whole(0),
    "optimizer.cooldown_steps": optional(POSITIVE),
    "optimizer.cooldown_curve": choice(*CURVES),
    "optimizer.first_lr": optional(NON_NEGATIVE),
    "optimizer.count_skipped": SWITCH,
    "optimizer.min_lr": NON_NEGATIVE,
    "optimizer.min_lr_ratio": _SHARE,
    "optimizer.groups": Kind(
        "a list such as [{match:*.embed*,lr_scale:0.1,weight_decay:0}]",
        lambda v: is_list(v, _is_group),
    ),
}


def check_optimizer(options: Mapping[str, Any], compiled: Mapping[str, Any]) -> None:
    for name, (other, users) in USED_ONLY_BY.items():
        if options[name] and options[name] != compiled[name] and options[other] not in users:
            raise UsageError(
                f"`optimizer.{name}` has no effect with optimizer.{other}={options[other]}",
                at="the command line",
                help=f"leave it out, or set optimizer.{other} to " + " or ".join(users),
            )
    if options["schedule"] != "constant" and lowest_rate(options) > options["lr"]:
        raise UsageError(
            f"`optimizer.min_lr` ({options['min_lr']}) is above `optimizer.lr` ({options['lr']})",
            at="the command line",
            help="lower optimizer.min_lr",
        )
