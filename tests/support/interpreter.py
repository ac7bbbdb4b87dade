"""Runs a freshly traced Graph on real CPU tensors, under autograd."""

import torch

from shardwright.ir import aten
from shardwright.ir.graph import map_values


def interpret(graph, tensors, ids):
    """The logits, given the model's parameters and buffers by name."""
    (call,) = graph.calls
    sources = {
        "batch": {"ids": ids},
        "weight": {key: tensors[name] for key, name in call.weights.items()},
    }
    (logits,) = run_region(graph.block_of(call).forward, (), sources)
    return logits


def run_region(region, inputs, sources=None):
    held = dict(zip(region.inputs, inputs, strict=True))
    for op in region.ops:
        args = map_values(op.args, held.__getitem__)
        kwargs = map_values(dict(op.kwargs), held.__getitem__)
        returned = _run_op(op, args, kwargs, sources)
        results = returned if isinstance(returned, list | tuple) else [returned]
        for value, result in zip(op.results, [r for r in results if r is not None], strict=True):
            assert aten.type_of(result) == value.type, f"{op.kind} at {op.origin}"
            held[value] = result
    return tuple(held[value] for value in region.outputs)


def _run_op(op, args, kwargs, sources):
    match op.kind:
        case "batch" | "weight":
            return sources[op.kind][args[0]]
        case "to":
            return args[0].to(args[1])
        case "bitcast":
            return args[0].contiguous().view(args[1])
        case "tensor":
            return torch.tensor(args[0], dtype=kwargs["dtype"])
        case "function":
            return _Function.apply(op, *args[1:])
        case "view":  # The graph has no strides, so it cannot promise that a view is possible.
            return args[0].reshape(args[1])
    return aten.execute(op.kind, args, kwargs, "cpu")


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, op, *inputs):
        results = tuple(result.clone() for result in run_region(op.regions[0], inputs))
        ctx.op = op
        ctx.save_for_backward(*inputs, *results)
        return results

    @staticmethod
    def backward(ctx, *gradients):
        gradients = gradients[: ctx.op.kwargs["outputs"]]
        results = run_region(ctx.op.regions[1], (*ctx.saved_tensors, *gradients))
        needed = ctx.needs_input_grad[1:]
        return None, *(g if wanted else None for g, wanted in zip(results, needed, strict=True))
