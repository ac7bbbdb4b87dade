"""Tasks: what a batch holds, how the model is called on it, and where the loss comes from."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardwright.compiler.config.schema import Config
from shardwright.compiler.task.base import Fields, Objective, Task
from shardwright.compiler.task.corrupted import masked_lm, seq2seq
from shardwright.compiler.task.custom import custom, read_sample
from shardwright.compiler.task.tokens import TokenTask, causal_lm, vocabulary, with_loss

__all__ = [
    "Fields",
    "Objective",
    "Task",
    "TokenTask",
    "causal_lm",
    "load_task",
    "task_of",
    "vocabulary",
    "with_loss",
]

TASKS: dict[str, Callable[[Mapping[str, Any]], Task]] = {
    "causal_lm": causal_lm,
    "custom": custom,
    "masked_lm": masked_lm,
    "seq2seq": seq2seq,
}
"""Each value of `model.task`, made from a program's settings."""


def task_of(settings: Mapping[str, Any]) -> Task:
    return TASKS[settings["model"]["task"]](settings)


def load_task(config: Config, folder: Path = Path()) -> Task:
    """`folder` is the config's, where `data.dataset` is imported from."""
    settings = asdict(config)
    if config.model.task == "custom":
        settings["data"]["prepared"] = {"sample": read_sample(settings["data"]["dataset"], folder)}
    return task_of(settings)
