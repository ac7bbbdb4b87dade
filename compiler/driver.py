"""One compilation: from a loaded config to a program's folder."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwright.backends.pytorch import emit_source
from shardwright.backends.pytorch.layout import describe_layout, describe_slots
from shardwright.backends.report import render_page
from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.optimizer import parameter_rules
from shardwright.compiler.budget.heap import needs_tight_heap
from shardwright.compiler.cluster import describe_job, launch_files
from shardwright.compiler.config import Config, LoadedConfig
from shardwright.compiler.data import PreparedData, prepare_data
from shardwright.compiler.garbage import collecting_rarely
from shardwright.compiler.imports import load_imports
from shardwright.compiler.lowering import Lowered, lower
from shardwright.compiler.manifest import describe_program
from shardwright.compiler.models import Model
from shardwright.compiler.output import check_output, write_output
from shardwright.compiler.plan_text import timelines
from shardwright.compiler.planner import Plan, plan_model
from shardwright.compiler.prediction import predict_step
from shardwright.compiler.report import REPORT
from shardwright.compiler.report.plan import describe_plan
from shardwright.compiler.strategy import effective_config, record_strategy, resolve_strategy
from shardwright.compiler.strategy.watch import check_watch
from shardwright.compiler.task import load_task
from shardwright.compiler.tracing import trace_task
from shardwright.compiler.tuning import Tuning, load_tuned
from shardwright.compiler.tuning.statements import format_tuning
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Strategy
from shardwright.ir.text import format_ir


@dataclass(frozen=True)
class CompiledProgram:
    out: Path
    config: Config
    model: Model
    data: PreparedData
    lowered: Lowered
    manifest: dict[str, Any]
    plan: Plan | None = None
    """What the planner found, under `parallel.auto`."""
    tuning: Tuning = field(default_factory=Tuning)


@collecting_rarely()
def compile_config(loaded: LoadedConfig, *, force: bool = False) -> CompiledProgram:
    config, out = loaded.config, Path(loaded.config.out)
    with loaded.locating(), tempfile.TemporaryDirectory(prefix="shardwright-") as scratch:
        check_output(out, force)
        imports = load_imports(config.model.imports)
        model, tuning = load_tuned(loaded)
        task = load_task(config, loaded.folder)
        plan = None
        if config.parallel.auto:
            plan = plan_model(loaded, model, imports, rows=1)
            loaded = loaded.with_overrides(plan.rows[0].overrides)
            config = loaded.config
        strategy = resolve_strategy(loaded, model.module)
        launch = launch_files(config, describe_job(config, model.name, strategy))
        objective = trace_task(model, task, imports, strategy, config.train.micro_batch)
        lowered = lower(
            objective.graph,
            replace(strategy, rules=imports.rules),
            lambda overrides: resolve_strategy(loaded.with_overrides(overrides), model.module),
        )

        data = prepare_data(
            config,
            vocab=objective.vocab,
            model_tokenizer=model.tokenizer,
            decoder_start=model.decoder_start,
            scratch=Path(scratch),
            folder=loaded.folder,
            prepared=objective.prepared,
        )
        layout = describe_layout(lowered.program, objective.vocab, model.entries)
        layout["tight_heap"] = needs_tight_heap(lowered.strategy, lowered.memory)
        if lowered.strategy.device == "cpu":
            for index, stage in enumerate(layout["stages"]):
                stage["slots"] = describe_slots(lowered.program, index)
        settings = _settings(loaded, lowered.strategy, data)
        settings["model"] |= asdict(tuning)
        _check_optimizer_groups(settings, layout)
        if strategy.watch:
            check_watch(config.debug.watch, model.module, layout["watch"]["modules"])
        prediction = predict_step(lowered.program, lowered.strategy, config.cluster)
        manifest = describe_program(lowered, config, prediction)
        shown = describe_plan(loaded.name, model.name, lowered, prediction, manifest, settings)
        files: dict[str, str | bytes | Path] = {
            **emit_source(
                lowered.program, imports.sources, config.backend.compile, objective.weight
            ),
            **launch,
            **model.files,
            **data.files,
            **_dumps(lowered),
            **timelines(lowered.program.graph, lowered.memory),
            "layout.json": _json(layout),
            "settings.json": _json(settings),
            "manifest.json": _json(manifest),
            REPORT: render_page(shown),
            **record_strategy(
                loaded,
                model.module,
                asked=strategy,
                settled=lowered.strategy,
                tuning=format_tuning(tuning, model.module),
            ),
        }
        write_output(out, files, force=force)
    model = replace(model, warnings=model.warnings + objective.warnings)
    return CompiledProgram(out, config, model, data, lowered, manifest, plan, tuning)


def _settings(loaded: LoadedConfig, strategy: Strategy, data: PreparedData) -> dict[str, Any]:
    settings = asdict(effective_config(loaded.config, strategy))
    del settings["out"]  # The folder can be moved.
    settings["data"] |= {"prepared": data.entry, "dataset": data.dataset}
    settings["eval"]["dataset"] = data.held_out_dataset
    return settings | {"compile_command": loaded.command}


def _check_optimizer_groups(settings: Mapping[str, Any], layout: Mapping[str, Any]) -> None:
    try:
        parameter_rules(settings["optimizer"], layout["parameters"])
    except UsageError as error:
        raise UserError(
            error.message, key="optimizer.groups", note=error.note, help=error.help
        ) from None


def _dumps(lowered: Lowered) -> dict[str, str]:
    return {
        f"ir/{number:02}-{name}.ir": format_ir(ir)
        for number, (name, ir) in enumerate(lowered.history)
    }


def _json(content: Any) -> str:
    return json.dumps(content, indent=1) + "\n"
