"""The error for a plan above its budget, with settings that have been tried and do fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardwright.compiler.budget.recompute import least_recompute, with_loss_chunk
from shardwright.compiler.budget.trials import Trials, fullest_node
from shardwright.compiler.config.sizes import format_size
from shardwright.compiler.plan_text import describe_moment, describe_usage
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Strategy, Tier

_OFFLOADS = ("optimizer", "activations", "params")
_MOST_SUGGESTIONS = 3

Remedy = tuple[str, dict[str, Any]]
"""An override, and the fields of the strategy, or of its `offload`, that it sets."""


def over_budget(trials: Trials, asked: Strategy, settled: Strategy) -> UserError:
    plans = trials.plans(settled)
    if all(trials.fitting(settled)):
        key, budget, needed = (
            "memory.host_budget",
            settled.host_budget,
            fullest_node(plans, settled),
        )
        stage = max(range(len(plans)), key=lambda index: plans[index].host)
        subject = f"a node with ranks of stage {stage} needs {format_size(needed)} of host memory"
        ranks = min(settled.devices_per_node, settled.mesh.world_size)
        note = f"a rank of it needs {format_size(plans[stage].host)}, and a node runs {ranks}"
    else:
        stage = max(range(len(plans)), key=lambda index: plans[index].peak.device)
        key, budget, needed = "memory.budget", settled.budget, plans[stage].peak.device
        subject = f"stage {stage} needs {format_size(needed)} on each device"
        moment = describe_moment(trials.graph, plans[stage].peak_at)
        note = f"its peak is at {moment}: {describe_usage(plans[stage].peak)}"
        if others := [
            n for n, fits in enumerate(trials.fitting(settled)) if not fits and n != stage
        ]:
            note += f"\nalso above the budget: stage {', '.join(map(str, others))}"
    assert budget is not None
    return UserError(
        f"{subject}, {format_size(needed - budget)} above `{key}` ({format_size(budget)})",
        key=key,
        note=note,
        help=_advice(trials, asked, settled),
    )


def _advice(trials: Trials, asked: Strategy, settled: Strategy) -> str:
    """The mildest single settings that fit or, failing that, a short list that does together."""
    remedies = list(_remedies(asked))
    found: list[tuple[Remedy, int]] = []
    for remedy in remedies:
        is_new = not any(_key(remedy) == _key(other) for other, _ in found)
        if is_new and len(found) < _MOST_SUGGESTIONS:
            strategy = _settle(trials, asked, [remedy])
            found += [(remedy, _peak(trials, strategy))] if trials.fits(strategy) else []
    if found:
        return "any one of these fits:\n" + "\n".join(
            f"  {_spell([remedy], asked)}  ({format_size(peak)})" for remedy, peak in found
        )

    for count in range(2, len(remedies) + 1):
        if trials.fits(_settle(trials, asked, needed := remedies[:count])):
            for remedy in reversed(needed[:-1]):
                fewer = [other for other in needed if other is not remedy]
                needed = fewer if trials.fits(_settle(trials, asked, fewer)) else needed
            peak = _peak(trials, _settle(trials, asked, needed))
            return f"these fit together ({format_size(peak)}):\n  {_spell(needed, asked)}"

    least = min(_peak(trials, settled), _peak(trials, _settle(trials, asked, remedies)))
    precision = ", use train.precision=bf16" if asked.precision == "fp32" else ""
    return (
        f"recompute, ZeRO and offload go no lower than {format_size(least)} on a device; raise "
        f"parallel.tp or parallel.pp{precision}, or lower train.micro_batch or train.seq_len"
    )


def _remedies(strategy: Strategy) -> Iterator[Remedy]:
    """Those that cost the least time come first."""
    stages = range(strategy.zero + 1, 4) if strategy.mesh.size("dp") > 1 else range(0)
    if strategy.schedule == "gpipe" and strategy.micro_batches > 1:
        yield "parallel.schedule=1f1b", {"schedule": "1f1b"}
    if 1 in stages:
        yield "parallel.zero=1", {"zero": 1}
    if strategy.budget and not strategy.auto_recompute and strategy.recompute != "full":
        yield "memory.recompute=auto", {"auto_recompute": True}
    yield from ((f"parallel.zero={zero}", {"zero": zero}) for zero in stages if zero > 1)
    if strategy.zero_group:
        yield "parallel.zero_group=null", {"zero_group": None}
    for what in _OFFLOADS:
        if getattr(strategy.offload, what) == "none":
            yield f"memory.offload.{what}=cpu", {what: "cpu"}
    if strategy.prefetch:
        yield "parallel.prefetch=0", {"prefetch": 0}
    for what in _OFFLOADS if strategy.host_budget else ():
        if getattr(strategy.offload, what) != "nvme":
            yield f"memory.offload.{what}=nvme", {what: "nvme"}


def _settle(trials: Trials, asked: Strategy, remedies: list[Remedy]) -> Strategy:
    fields = {name: value for _, changes in remedies for name, value in changes.items()}
    tiers: dict[str, Tier] = {name: fields.pop(name) for name in _OFFLOADS if name in fields}
    changed = replace(asked, offload=replace(asked.offload, **tiers), **fields)
    strategy = with_loss_chunk(trials.graph, changed)
    if changed.auto_recompute:
        return least_recompute(trials, strategy, may_chunk=asked.loss_chunk is None)
    return strategy


def _peak(trials: Trials, strategy: Strategy) -> int:
    return max(plan.peak.device for plan in trials.plans(strategy))


def _key(remedy: Remedy) -> str:
    return remedy[0].partition("=")[0]


def _spell(remedies: list[Remedy], asked: Strategy) -> str:
    overrides = list({_key(remedy): remedy[0] for remedy in remedies}.values())
    needs_path = "nvme" not in vars(asked.offload).values() and "=nvme" in " ".join(overrides)
    return " ".join([*overrides, *["memory.offload.path=FOLDER"] * needs_path])
