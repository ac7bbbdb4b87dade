"""Run a program's step on fake CUDA tensors, which needs a CUDA build of torch but no GPU."""

import importlib
import json
import math
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.ranks import enter_program, run_ranks

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class DeviceRules(TorchDispatchMode):
    """Fails on what fake tensors let through, and records the operators that ran on the device."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "prim":
            return operator(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        on_host = [tensor for tensor in inputs if tensor.device.type == "cpu"]
        on_device = len(on_host) < len(inputs)

        if operator is aten._to_copy.default:
            crosses = (
                torch.device(kwargs.get("device") or args[0].device).type != args[0].device.type
            )
            assert not crosses or kwargs.get("non_blocking"), "host sync: a blocking copy"
        elif operator is aten.copy_.default:
            crosses = on_host and on_device
            assert not crosses or any(args[2:]), "host sync: a blocking copy"
        elif operator.namespace == "c10d":
            assert not on_host, f"mixed devices: NCCL cannot take a host tensor in {operator}"
        elif on_device:
            # A host tensor of no dimensions is passed to the kernel as a number.
            assert not any(tensor.dim() for tensor in on_host), f"mixed devices in {operator}"
            assert not _reads_values(operator, args), f"host sync: {operator} reads device values"

        result = operator(*args, **kwargs)
        if on_device:
            self.operators.add(str(operator.overloadpacket))
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _reads_values(operator, args):
    if operator in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return any(tag in operator.tags for tag in READS_VALUES)


@contextmanager
def fake_cuda(rank, world_size):
    """Be one rank of a job in which no operator computes and no collective moves anything."""
    assert torch.backends.cuda.is_built(), "this needs a CUDA build: run `make test-cuda-dry`"
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    with FakeTensorMode(), torch.no_grad():
        yield
    dist.destroy_process_group()


def dry_run(out, rank):
    """Take two steps as `rank` of the program in `out`; return the names of the operators run."""
    layout, settings = (json.loads((out / f"{n}.json").read_text()) for n in ("layout", "settings"))
    train = settings["train"]
    shape = (layout["micro_batches"], train["micro_batch"], train["seq_len"] + 1)

    def load(module, name):
        return getattr(importlib.import_module(module), name)

    def main():
        enter_program(out)
        stages = load("stages", "STAGES")
        with fake_cuda(rank, math.prod(size for _, size in layout["mesh"])):
            mesh = load("runtime.mesh", "Mesh")(layout, CUDA)
            mesh.warm_up()
            model = load("runtime.model", "Model")(mesh, layout)
            optimizer = load("runtime.optimizer", "Optimizer")(mesh, model, settings)
            stage = stages[mesh["pp"].index](mesh, model, optimizer)
            tokens = torch.zeros(shape, dtype=torch.int64)
            with DeviceRules() as rules:
                for step in (1, 2):
                    batch = load("runtime.data", "Batch")(mesh, tokens, seed=0, step=step)
                    result = stage.step(batch)
                    assert result.loss.device == result.grad_norm.device == CUDA
        return rules.operators

    [operators] = run_ranks(1, main, strict=False)
    return operators
