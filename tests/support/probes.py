"""Looking inside the ranks of a running program. Each probe is an `around` for `run_program`."""

import importlib
import math
from collections import defaultdict
from unittest import mock

import torch

from shardwright.ir.torch_internals import TorchDispatchMode


def final_model(train):
    """Train, and return the rank's `Model`."""
    model_class = importlib.import_module("runtime.model").Model
    with mock.patch.object(
        model_class, "__init__", autospec=True, side_effect=model_class.__init__
    ) as built:
        train()
    return built.call_args.args[0]


def owned_weights(train):
    parts = defaultdict(list)
    for share in final_model(train).shares:
        parts[share.name].append(share.weights.read())
    return {name: torch.cat(each) for name, each in parts.items()}


class MatmulCounter(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "addmm_", "baddbmm"):
            a, b = args[-2:]
            self.flops += 2 * math.prod(a.shape) * b.shape[-1]
        return func(*args, **(kwargs or {}))


def work_done(train):
    """The bytes of weights that the rank still holds after training, and its matmul FLOPs."""
    with MatmulCounter() as counter:
        model = final_model(train)
    tensors = [t for b in model.buckets for t in (b.owned_weights.tensor, *b.weights.values())]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(storages.values()), counter.flops


def dropout_masks(train):
    masks, native_dropout = [], torch.native_dropout

    def record(*args):
        result = native_dropout(*args)
        masks.append(result[1].clone())
        return result

    with mock.patch.object(torch, "native_dropout", record):
        train()
    return masks


def shapes_made(train):
    """The shape of every tensor that an operator returns."""
    shapes = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                shapes.add(tuple(result.shape))
            return result

    with Recorder():
        train()
    return shapes
