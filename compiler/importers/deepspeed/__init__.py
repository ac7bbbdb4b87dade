"""DeepSpeed's JSON config."""

from functools import partial
from pathlib import Path

from shardwright.compiler.importers.deepspeed import document, tables
from shardwright.compiler.importers.deepspeed.optimizer import translate_optimizer
from shardwright.compiler.importers.deepspeed.step import translate_batch, translate_precision
from shardwright.compiler.importers.deepspeed.zero import translate_zero
from shardwright.compiler.importers.translation import Translation, Verdict, count, switch


def translate_config(text: str, path: Path) -> Translation:
    keys = document.read_keys(text, path)
    values = {name: value for name, value in keys.items() if value is not None}
    source = Translation("DeepSpeed config", values, partial(document.locate, text, path))
    for name in keys:
        if name not in values:
            source.record(Verdict.NOT_NEEDED, name, "it is empty")
    source.record(Verdict.OPEN, "the model", "set model.hf, model.spec or model.module")
    source.record(Verdict.OPEN, "the data", "set data.path, train.seq_len and train.steps")
    translate_batch(source)
    translate_precision(source)
    translate_zero(source)
    translate_optimizer(source)
    _translate_model_parallelism(source)
    _translate_boards(source)
    _skip_what_is_off(source)
    source.finish(tables.NOT_NEEDED, tables.UNSUPPORTED)
    return source


def _translate_model_parallelism(source: Translation) -> None:
    for name in (
        "tensor_parallel.autotp_size",
        "tensor_parallel.tp.tp_size",
        "tensor_parallel.tp_size",
    ):
        if source.values.get(name) == 0 or "parallel.tp" in source.settings:
            source.skip("it splits nothing more", name)
        else:
            source.copy(name, "parallel.tp", count)
    if source.is_open("pipeline.stages") or isinstance(source.values.get("pipeline.stages"), int):
        source.copy("pipeline.stages", "parallel.pp", count)
    if source.values.get(name := "pipeline.activation_checkpoint_interval"):
        source.put("memory.recompute", "full", name, note="each layer on its own")
    else:
        source.skip("it is off", name)
    source.expect("sequence_parallel_size", count, 1, "Ulysses sequence parallelism")
    if source.unsettled("activation_checkpointing."):
        detail = "the model's code turns it on; if yours does, set memory.recompute=full"
        source.record(Verdict.OPEN, "recompute", detail)


def _translate_boards(source: Translation) -> None:
    if source.get(name := "tensorboard.enabled", switch):
        source.put("monitor.tensorboard", True, name, note="in RUN/tensorboard")
    if source.get(name := "wandb.enabled", switch):
        project = source.get("wandb.project", str, "deepspeed")
        source.put("monitor.wandb", project, name, "wandb.project")


def _skip_what_is_off(source: Translation) -> None:
    for name in source.unsettled():
        if name.endswith(".enabled") and not source.is_open(name) and not source.get(name, switch):
            source.skip("it is off", *source.unsettled(name.removesuffix("enabled")))
    for name in source.unsettled():
        if source.values[name] is False and name in tables.OFF_BY_DEFAULT:
            source.skip("it is off", name)
