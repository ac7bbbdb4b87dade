"""A loaded model's graph for one micro-batch, with the checks that need the trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from shardwright.compiler.evaluation import check_eval_mode
from shardwright.compiler.imports import Imports, check_operators
from shardwright.compiler.models import Model
from shardwright.compiler.task import Objective, Task, causal_lm
from shardwright.compiler.trace.capture import capture
from shardwright.compiler.trace.experts_contract import check_experts
from shardwright.compiler.trace.lower import lower
from shardwright.compiler.trace.watch import marking_outputs
from shardwright.compiler.tuning.adapters import check_adapters
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Graph
from shardwright.ir.strategy import DTYPES, Strategy


def trace_model(
    model: Model, imports: Imports, strategy: Strategy, samples: int, positions: int
) -> Graph:
    """The graph of a causal language model, up to its logits."""
    task = causal_lm({"train": {"seq_len": positions}})
    return _trace(model, task, imports, strategy, samples)


def trace_task(
    model: Model, task: Task, imports: Imports, strategy: Strategy, samples: int
) -> Objective:
    return task.objective(_trace(model, task, imports, strategy, samples), model)


def _trace(model: Model, task: Task, imports: Imports, strategy: Strategy, samples: int) -> Graph:
    forward, fields = partial(task.run, model), task.batch_types(samples)
    dtype = DTYPES[strategy.precision]

    def run() -> Graph:
        captured = capture(forward, model.module, fields, model.buffer_values, dtype)
        return lower(captured, model.module)

    with marking_outputs(model.module, strategy.watch), _suspecting_length(model, task):
        traced = run()
        if strategy.evaluates:
            check_eval_mode(model.module, traced, run)
    check_operators(traced.block_of(traced.calls[0]).ops(), imports)
    check_adapters(traced, model)
    check_experts(traced, model.module)
    return traced


@contextmanager
def _suspecting_length(model: Model, task: Task) -> Iterator[None]:
    """A table of positions that is too short fails in words that name neither it nor the key."""
    try:
        yield
    except UserError as error:
        ids, most = task.fields.get("ids"), model.max_positions
        if ids and most and ids.shape[0] > most and not error.help:
            error.help = f"the model has {most} positions; lower train.seq_len to that"
        raise
