"""The optimizer's settings. All can be changed at launch, but for what Muon steps."""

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
    NeedsCompiling,
    Settings,
    choice,
    is_list,
    number,
    optional,
    whole,
)
from .modes import USED_ONLY_BY
from .muon import RATE_RATIOS
from .schedule import CURVES, SCHEDULES, WARMUPS, lowest_rate


def _is_group(group: Any) -> bool:
    fields = {
        "match": PATH,
        "lr_scale": NON_NEGATIVE,
        "weight_decay": optional(NON_NEGATIVE),
        "rule": optional(choice("muon", "adamw")),
    }
    return (
        isinstance(group, dict)
        and "match" in group
        and all(key in fields and fields[key].accepts(value) for key, value in group.items())
    )


def _adopt_name(settings: Settings, name: str) -> str:
    if "muon" in (name, settings["optimizer"]["name"]):
        raise NeedsCompiling("Muon's collectives are compiled into the program")
    return name


def _adopt_groups(settings: Settings, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    before, now = (
        [(group["match"], group["rule"]) for group in each if group.get("rule")]
        for each in (settings["optimizer"]["groups"], groups)
    )
    if now != before:
        raise NeedsCompiling("the groups that have a `rule` are compiled into the program")
    return groups


_SHARE = optional(number("from 0 to 1", lambda v: 0 <= v <= 1))
_FINITE = number("of any size", lambda v: True)

OPTIMIZER_SETTINGS = {
    "optimizer.name": choice("adamw", "adam", "sgd", "muon")._replace(adopt=_adopt_name),
    "optimizer.lr": NON_NEGATIVE,
    "optimizer.betas": Kind(
        "two numbers from 0 and below 1, such as [0.9,0.95]",
        lambda v: is_list(v, BELOW_ONE.accepts) and len(v) == 2,
    ),
    "optimizer.eps": POSITIVE,
    "optimizer.momentum": BELOW_ONE,
    "optimizer.nesterov": SWITCH,
    "optimizer.ns_steps": Kind(
        "a whole number from 1 to 99", lambda v: type(v) is int and 0 < v < 100
    ),
    "optimizer.ns_coefficients": Kind(
        "three numbers, such as [3.4445,-4.775,2.0315]",
        lambda v: is_list(v, _FINITE.accepts) and len(v) == 3,
    ),
    "optimizer.adjust_lr_fn": choice(*RATE_RATIOS),
    "optimizer.muon_lr_scale": NON_NEGATIVE,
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
        _adopt_groups,
    ),
}


def check_optimizer(options: Mapping[str, Any], compiled: Mapping[str, Any]) -> None:
    for name, (other, users) in USED_ONLY_BY.items():
        is_set = bool(options[name]) or users == ("muon",)  # Else 0 or null turns it off.
        if is_set and options[name] != compiled[name] and options[other] not in users:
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
