"""Runs the model's forward once, with no data, and records it as an fx graph."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from shardwright.compiler.trace import functions, operators, private, state
from shardwright.compiler.trace.builder import BATCH, TOKEN_IDS, Builder
from shardwright.compiler.trace.experts import standing_in_for_experts
from shardwright.compiler.trace.recorder import Recorder
from shardwright.compiler.trace.source import Stack
from shardwright.compiler.trace.tensor import Traced
from shardwright.ir.diagnostics import UserError
from shardwright.ir.types import TensorType

Forward = Callable[[torch.Tensor], torch.Tensor]
OnBatch = Callable[[Mapping[str, torch.Tensor]], tuple[torch.Tensor, ...]]


def trace_fx(
    forward: Forward,
    module: nn.Module,
    shape: tuple[int, int],
    buffer_values: Mapping[str, torch.Tensor] | None = None,
    dtype: torch.dtype = torch.float32,
) -> fx.Graph:
    """`capture` for `forward(ids)`, which takes token ids of the given shape to logits."""

    def run(batch: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor]:
        return (check_logits(forward(batch["ids"]), shape),)

    fields = {"ids": TensorType(tuple(shape), torch.int64)}
    return capture(run, module, fields, buffer_values or {}, dtype)


def capture(
    forward: OnBatch,
    module: nn.Module,
    fields: Mapping[str, TensorType],
    buffer_values: Mapping[str, torch.Tensor],
    dtype: torch.dtype,
) -> fx.Graph:
    """The functional ATen graph of `forward(batch)`, for a micro-batch of these fields.

    The parameters and buffers of `module` are its `get_attr` nodes. `builder` lists what each
    node's `meta` holds.
    """
    state.refuse_backward_hooks(module)
    record = partial(_record, forward, module, fields, buffer_values, dtype)
    with state.refuse_host_randomness(record):
        return record()


def _record(
    forward: OnBatch,
    module: nn.Module,
    fields: Mapping[str, TensorType],
    buffer_values: Mapping[str, torch.Tensor],
    dtype: torch.dtype,
) -> fx.Graph:
    builder = Builder(Stack(module, sys._getframe()))
    recorder = Recorder(builder, dtype)
    reason = TOKEN_IDS if "ids" in fields else BATCH
    batch = {n: builder.source("placeholder", n, type, varies=reason) for n, type in fields.items()}
    state.declare_weights(recorder, module, buffer_values)

    def run() -> tuple[fx.Node, ...]:
        with _blame_the_model(builder), _recording(recorder):
            outputs = forward({name: Traced.of(builder, node) for name, node in batch.items()})
        builder.locate()
        return tuple(recorder.adopt(output).node for output in outputs)

    with state.lend_weights(recorder, module), standing_in_for_experts(recorder, module):
        before = state.attributes(module)
        first, *others = run()
        state.refuse_carried_state(module, before, first, lambda: run()[0])
    builder.graph.output((first, *others) if others else first)
    for node in batch.values():
        if not node.users:
            builder.graph.erase_node(node)
    return builder.graph


@contextmanager
def _recording(recorder: Recorder) -> Iterator[None]:
    def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
        return functions.apply(recorder, function, *args, **kwargs)

    @contextmanager
    def autocast(enabled: bool) -> Iterator[None]:
        if enabled:
            recorder.builder.refuse(
                "the model turns `torch.autocast` on",
                note="autocast follows different rules on each device, and the graph names no "
                "device",
                help="remove it and set `train.precision`, or cast with `.to(dtype)`",
            )
        before, recorder.autocast_off = recorder.autocast_off, True
        yield
        recorder.autocast_off = before

    # A frozen nn.TransformerEncoderLayer would otherwise become one opaque inference kernel.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.enable_grad(),
            private.intercept_autocast(autocast),
            private.intercept_functions(apply_function),
            private.intercept_operators(partial(operators.handle, recorder)),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextmanager
def _blame_the_model(builder: Builder) -> Iterator[None]:
    """Report the first refusal, even one that was caught, or else the forward's own exception."""
    try:
        yield
    except Exception as error:
        if builder.refusal:
            raise builder.refusal from None
        if isinstance(error, UserError):
            raise
        path, place = builder.stack.blame(error)
        cause, _, details = str(error).strip().partition("\n")
        notes = [details.strip(), path and f"in the module `{path}`"]
        raise UserError(
            f"the model's forward failed with {type(error).__name__}: {cause}".removesuffix(": "),
            at=place,
            note="\n".join(filter(None, notes)),
        ) from error
    if builder.refusal:
        raise builder.refusal


def check_logits(logits: Any, shape: tuple[int, ...]) -> torch.Tensor:
    if not isinstance(logits, torch.Tensor):
        found = f"a value of type {type(logits).__name__}"
    elif logits.ndim != 3 or logits.shape[:2] != shape or not logits.is_floating_point():
        found = f"a {logits.dtype} tensor of shape {list(logits.shape)}"
    else:
        return logits
    raise UserError(
        f"the model returns {found}, not logits",
        key="model",
        help=f"return a floating-point tensor of shape [{shape[0]}, {shape[1]}, vocabulary]",
    )
