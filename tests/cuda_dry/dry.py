"""Run a program's step on fake CUDA tensors, which needs a CUDA build of torch but no GPU."""

import importlib
import json
import math
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.cuda_dry.rules import DeviceRules
from tests.support.ranks import enter_program, run_ranks

CUDA = torch.device("cuda", 0)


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
    train, offload = settings["train"], settings["memory"]["offload"]
    fields = 4 if settings["data"]["mask_documents"] else 2
    shape = (fields, layout["micro_batches"], train["micro_batch"], train["seq_len"])

    def main():
        enter_program(out)
        stages, rules = _module("stages").STAGES, DeviceRules()
        _stand_in_for_the_disk(rules)
        if offload["optimizer"] != "none":
            _allow_the_host_optimizers_waits(rules)
        with (
            fake_cuda(rank, math.prod(size for _, size in layout["mesh"])),
            rules.streams.standing_in(_module("runtime.lanes")),
        ):
            mesh = _module("runtime.mesh").Mesh(layout, CUDA)
            mesh.warm_up()
            with rules, rules.waits_allowed():
                model = _module("runtime.model").Model(mesh, layout, offload["path"])
            optimizer = _module("runtime.optimizer").Optimizer(mesh, model, settings)
            stage = stages[mesh["pp"].index](mesh, model, optimizer)
            tokens = torch.zeros(shape, dtype=torch.int64)
            rules.operators.clear()
            with rules:
                for step in (1, 2):
                    batch = _module("runtime.data").Batch(mesh, tokens, seed=0, step=step)
                    result = stage.step(batch)
                    assert result.loss.device == result.grad_norm.device == CUDA
            model.close()
        return rules.operators

    [operators] = run_ranks(1, main, strict=False)
    return operators


_module = importlib.import_module


def _stand_in_for_the_disk(rules):
    """Fake tensors have neither bytes nor an address. The patches end with the forked rank."""

    def transfer(name):
        def move(disk, offset, buffer):
            assert buffer.device.type == "cpu", "mixed devices: the disk takes host memory"
            rules.operators.add(f"disk {name}")

        return move

    disk = _module("runtime.disk").Disk
    disk.read, disk.write = transfer("read"), transfer("write")
    FakeTensor.data_ptr = lambda tensor: 0


def _allow_the_host_optimizers_waits(rules):
    """It needs the clip factor and the overflow flag, and its gradients' sums over other ranks."""
    step, model = _module("runtime.updates").Step, _module("runtime.model").Model
    step.to = rules.waits_allowed()(step.to)
    model._sum_through_device = rules.waits_allowed()(model._sum_through_device)
