"""The error for a plan above its budget, with settings that have been tried and do fit."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from shardwright.compiler.budget.recompute import default_chunk, with_recompute
from shardwright.compiler.budget.trials import Trials, fullest_node
from shardwright.compiler.config.sizes import format_size
from shardwright.compiler.plan_text import describe_moment, describe_usage
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Strategy

_OFFLOADS = ("optimizer", "activations", "params")
_MOST_SUGGESTIONS = 3

Reconsider = Callable[[Sequence[str]], Strategy]
"""What the user would be asking for with some more overrides. May raise a `UserError`."""


class _Outcome(NamedTuple):
    fits: bool
    needed: int


def over_budget(trials: Trials, settled: Strategy, reconsider: Reconsider | None) -> UserError:
    plans, fitting = trials.plans(settled), trials.fitting(settled)
    on_host = all(fitting)
    needed = _needed(trials, settled, on_host)
    if on_host:
        key, budget = "memory.host_budget", settled.host_budget
        stage = max(range(len(plans)), key=lambda index: plans[index].host)
        subject = f"a node with ranks of stage {stage} needs {format_size(needed)} of host memory"
        ranks = min(settled.devices_per_node, settled.mesh.world_size)
        note = f"a rank of it needs {format_size(plans[stage].host)}, and a node runs {ranks}"
    else:
        key, budget = "memory.budget", settled.budget
        stage = max(range(len(plans)), key=lambda index: plans[index].peak.device)
        subject = f"stage {stage} needs {format_size(needed)} on each device"
        moment = describe_moment(trials.graph, plans[stage].peak_at)
        note = f"its peak is at {moment}: {describe_usage(plans[stage].peak)}"
        if others := [str(n) for n, fits in enumerate(fitting) if not fits and n != stage]:
            note += f"\nalso above the budget: stage {', '.join(others)}"
    assert budget is not None
    limit = f"`{key}`"
    if settled.budget_is_implied and not on_host:
        key, limit = "cluster.device_memory", "the usable part of `cluster.device_memory`"
    return UserError(
        f"{subject}, {format_size(needed - budget)} above {limit} ({format_size(budget)})",
        key=key,
        note=note,
        help=reconsider and _advice(trials, settled, reconsider, on_host),
    )


def _needed(trials: Trials, strategy: Strategy, on_host: bool) -> int:
    plans = trials.plans(strategy)
    if on_host:
        return fullest_node([plan.host for plan in plans], strategy)
    return max(plan.peak.device for plan in plans)


def _advice(trials: Trials, settled: Strategy, reconsider: Reconsider, on_host: bool) -> str:
    """The mildest single settings that fit or, failing that, a short list that does together."""
    own_need = _needed(trials, settled, on_host)

    @cache
    def attempt(*remedies: str) -> _Outcome:
        try:
            strategy = with_recompute(trials, reconsider(_overrides(remedies, settled)))
            return _Outcome(trials.fits(strategy), _needed(trials, strategy, on_host))
        except UserError:  # they contradict another setting
            return _Outcome(False, own_need)

    def needs(*remedies: str) -> str:
        return f"needs {format_size(attempt(*remedies).needed)}{' on a node' * on_host}"

    remedies = list(_host_remedies(settled) if on_host else _remedies(trials, settled))
    found: dict[str, str] = {}
    for remedy in remedies:
        if _key(remedy) not in found and len(found) < _MOST_SUGGESTIONS and attempt(remedy).fits:
            found[_key(remedy)] = f"  {' '.join(_overrides([remedy], settled))}  ({needs(remedy)})"
    if found:
        return "\n".join(["any one of these fits:", *found.values()])

    for count in range(2, len(remedies) + 1):
        if attempt(*(needed := remedies[:count])).fits:
            for remedy in reversed(needed[:-1]):
                fewer = [other for other in needed if other != remedy]
                needed = fewer if fewer and attempt(*fewer).fits else needed
            spelled = " ".join(_overrides(needed, settled))
            return f"these fit together ({needs(*needed)}):\n  {spelled}"

    if on_host:
        return "raise memory.host_budget, or lower cluster.devices_per_node to use more nodes"
    least = min(own_need, attempt(*remedies).needed)
    precision = ", use train.precision=bf16" if settled.precision == "fp32" else ""
    return (
        f"recompute, ZeRO and offload go no lower than {format_size(least)} on a device; raise "
        f"parallel.tp or parallel.pp{precision}, or lower train.micro_batch or train.seq_len\n"
        "parallel.cp shares out long sequences, and parallel.ep experts"
    )


def _remedies(trials: Trials, strategy: Strategy) -> Iterator[str]:
    """Those that cost the least time come first."""
    lowest = min([strategy.zero, *strategy.zero_stages.values()])
    stages = range(lowest + 1, 4) if strategy.mesh.data_ranks > 1 else range(0)
    if strategy.schedule == "gpipe" and strategy.micro_batches > 1:
        yield "parallel.schedule=1f1b"
    if 1 in stages:
        yield "parallel.zero=1"
    if not strategy.loss_chunk and (positions := default_chunk(trials.graph)):
        yield f"memory.loss_chunk={positions}"
    if not strategy.auto_recompute and strategy.recompute != "full":
        yield "memory.recompute=auto"
    yield from (f"parallel.zero={zero}" for zero in stages if zero > 1)
    if strategy.zero_group:
        yield "parallel.zero_group=null"
    yield from _moves(strategy, {"none"}, "cpu")
    if strategy.prefetch:
        yield "parallel.prefetch=0"
    if strategy.host_budget:
        yield from _moves(strategy, {"none", "cpu"}, "nvme")


def _host_remedies(strategy: Strategy) -> Iterator[str]:
    if strategy.mesh.data_ranks > 1:
        yield from (f"parallel.zero={zero}" for zero in range(strategy.zero + 1, 4))
    if strategy.budget:  # with none, nothing says that the device has the room
        yield from _moves(strategy, {"cpu"}, "none")
    if strategy.background_saves:
        yield "checkpoint.background=false"
    yield from _moves(strategy, {"cpu"}, "nvme")


def _moves(strategy: Strategy, sources: set[str], target: str) -> Iterator[str]:
    movable = (what for what in _OFFLOADS if getattr(strategy.offload, what) in sources)
    return (f"memory.offload.{what}={target}" for what in movable)


def _key(override: str) -> str:
    return override.partition("=")[0]


def _overrides(remedies: Sequence[str], strategy: Strategy) -> list[str]:
    """The last remedy for each key, and a folder if they are the first to need one."""
    overrides = list({_key(remedy): remedy for remedy in remedies}.values())
    has_path = "nvme" in vars(strategy.offload).values()
    needs_path = not has_path and any(override.endswith("=nvme") for override in overrides)
    return [*overrides, *["memory.offload.path=FOLDER"] * needs_path]
