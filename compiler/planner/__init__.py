"""The planner: the fastest layouts that fit, among those that agree with the user's settings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from shardwright.backends.runtime.errors import counted
from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.garbage import collecting_rarely
from shardwright.compiler.imports import Imports, load_imports
from shardwright.compiler.models import Model
from shardwright.compiler.planner.bounds import Bounds
from shardwright.compiler.planner.fewest import fewest_devices
from shardwright.compiler.planner.graphs import Graphs
from shardwright.compiler.planner.layout import KEYS, Layout, Shape
from shardwright.compiler.planner.limits import Limit, with_nominal_speeds
from shardwright.compiler.planner.problem import Found, Problem, Tally
from shardwright.compiler.planner.result import NothingFits, Plan, Row
from shardwright.compiler.planner.search import Search
from shardwright.compiler.planner.space import Space, freeing
from shardwright.compiler.prediction import as_used, predict_step
from shardwright.compiler.strategy import resolve_strategy
from shardwright.compiler.task import load_task
from shardwright.compiler.tracing import trace_task
from shardwright.compiler.tuning import load_tuned
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Strategy

__all__ = ["NothingFits", "Plan", "Row", "plan_config", "plan_model"]


@collecting_rarely()
def plan_config(loaded: LoadedConfig, *, rows: int, free: bool = False) -> Plan:
    """With `free`, the layout in the YAML files is searched too."""
    if rows < 1:
        raise UserError(f"a plan cannot have {rows} rows", help="ask for at least 1")
    config = loaded.config
    with loaded.locating():
        imports = load_imports(config.model.imports)
        model, _ = load_tuned(loaded)
        freed = freeing(loaded, model.module) if free else []
        plan = plan_model(loaded.with_overrides(freed), model, imports, rows=rows)
    return replace(plan, rows=[replace(r, overrides=[*freed, *r.overrides]) for r in plan.rows])


def plan_model(loaded: LoadedConfig, model: Model, imports: Imports, *, rows: int) -> Plan:
    space, tally = Space(loaded, model.module), Tally()
    task = load_task(loaded.config, loaded.folder)
    graphs = Graphs(lambda n, asked: trace_task(model, task, imports, asked, n).graph)
    cluster, limit = with_nominal_speeds(loaded.config.cluster), Limit.of(loaded.config)

    @cache
    def resolve(layout: Layout) -> Strategy:
        overrides = space.overrides(layout)
        if (ranks := layout.shape.mesh.world_size) > space.devices:
            overrides.append(f"cluster.devices={ranks}")
        strategy = resolve_strategy(loaded.with_overrides(overrides), model.module)
        return replace(strategy, rules=imports.rules)

    # Devices stay idle only if no layout can use them all.
    for ranks in range(space.devices, 0, -1):
        if not (shapes := list(space.shapes(ranks))):
            continue
        example = resolve(_mildest(space, shapes[0]))
        bounds = Bounds(graphs, as_used(cluster, example), limit)
        problem = Problem(space, graphs, bounds, cluster, limit, resolve, example)
        found = Search(problem, shapes, rows, tally).run()
        if found:
            return _plan(problem, model, found, tally)
        if tally.too_large:
            raise _nothing_fits(problem, ranks)
    if tally.first_refusal:
        raise tally.first_refusal
    resolve_strategy(loaded, model.module)  # It may know what is wrong with the settings.
    raise UserError(
        f"no layout on {counted(space.devices, 'device')} agrees with what is set",
        key="cluster.devices",
        note="it must divide the batch, and keep the strategy's cuts and splits",
        help="set fewer of the `parallel` keys, or give more devices",
    )


def _mildest(space: Space, shape: Shape) -> Layout:
    return Layout(shape, space.savings(shape.mesh)[0])


def _plan(problem: Problem, model: Model, found: Sequence[Found], tally: Tally) -> Plan:
    space, loaded = problem.space, problem.space.loaded
    best, ranks = found[0].prediction.step_seconds, found[0].strategy.mesh.world_size
    rows, unknown = [], set[str]()
    for each in found:
        ranked = stated = each.prediction
        if problem.cluster != loaded.config.cluster:
            stated = predict_step(each.program, each.strategy, loaded.config.cluster)
        unknown.update(stated.unknown)
        step, exposed = ranked.step_seconds, ranked.exposed_seconds
        parts = {"communication": exposed, "bubble": ranked.bubble * step}
        parts = {"compute": step - sum(parts.values()), **parts}
        overrides = space.overrides(each.layout)
        rows.append(
            Row(
                settings=each.layout.settings,
                overrides=overrides,
                command=loaded.with_overrides(overrides).command,
                cuts=each.strategy.cuts or (),
                peak_bytes=max(plan.peak.device for plan in each.memory),
                step_seconds=None if stated.unknown else stated.step_seconds,
                bubble=round(stated.bubble, 6),
                exposed_communication_seconds=None if stated.unknown else stated.exposed_seconds,
                shares={name: seconds / best for name, seconds in parts.items()},
            )
        )
    return Plan(
        rows=rows,
        model=model.name,
        ranks=ranks,
        global_batch=space.global_batch(ranks),
        limit=problem.limit,
        kept=space.kept,
        assumed={f"cluster.{key}": getattr(problem.cluster, key) for key in sorted(unknown)},
        simulated=tally.simulated,
        too_large=tally.too_large,
        refused=dict(tally.refused),
        notes=list(_notes(space, ranks, 1 - tally.unexplored / best)),
    )


def _notes(space: Space, ranks: int, possible_gain: float) -> Iterator[str]:
    config = space.loaded.config
    if not config.cluster.devices and not space.fixes_mesh:
        yield f"cluster.devices is not set, so this is for {counted(ranks, 'device')}"
    if ranks < space.devices:
        yield f"no layout that agrees with the settings uses all {space.devices} devices"
    if not config.train.global_batch:
        yield f"train.global_batch is not set, so it is taken as {space.global_batch(ranks)}"
    if possible_gain > 0:
        yield (
            "the search reached its limit; a layout that was not simulated could be at most "
            f"{possible_gain:.1%} faster. Set some keys to narrow it"
        )
    yield from _freeing_hint(space)


def _freeing_hint(space: Space) -> Iterator[str]:
    if keys := [key for key in KEYS if space.loaded.source(key) == "file"]:
        yield (
            f"the config sets {counted(len(keys), 'key')} of the layout; `shardwright plan --free` "
            f"searches those too, and '~{keys[0]}' frees one"
        )


def _nothing_fits(problem: Problem, ranks: int) -> NothingFits:
    space = problem.space
    layout, looked_at = (
        (None, ranks) if space.fixes_mesh else fewest_devices(problem, space.devices)
    )
    if layout:
        advice = (
            f"the fewest devices that fit are {looked_at}: set cluster.devices={looked_at}\n"
            f"one such layout is {' '.join(space.overrides(layout))}"
        )
    elif space.fixes_mesh:
        advice = "dp, tp and pp are all set, so more devices change nothing; leave one of them out"
    else:
        advice = (
            f"none was found on up to {looked_at:,} devices either; "
            f"raise `{problem.limit.key}`, or lower train.seq_len"
        )
    notes = list(_freeing_hint(space))
    if not space.may_offload:
        notes.append("offload is searched once memory.host_budget says what a node's host can hold")
    error = NothingFits(
        f"no layout on {counted(ranks, 'device')} fits in {problem.limit}",
        key=problem.limit.key,
        note="\n".join(notes),
        help=advice,
    )
    error.fewest_devices = looked_at if layout else None
    return error
