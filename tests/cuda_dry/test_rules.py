import pytest
import torch
import torch.distributed as dist

from tests.cuda_dry.dry import CUDA, fake_cuda
from tests.cuda_dry.rules import DeviceRules
from tests.support.ranks import RankFailure, run_ranks


def run(statement):
    def main():
        with fake_cuda(rank=0, world_size=2), DeviceRules():
            x = torch.ones(4, device=CUDA)
            exec(statement, {"torch": torch, "dist": dist, "x": x})  # noqa: S102

    run_ranks(1, main, strict=False)


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("x + torch.ones(4)", "mixed devices"),
        ("x[torch.arange(2)]", "mixed devices"),
        ("dist.all_reduce(torch.ones(4))", "mixed devices"),
        ("torch.native_layer_norm(x.half(), [4], x, x, 1e-5)", "mixed dtypes"),
        ("x.sum().item()", "host sync"),
        ("bool(x.any())", "host sync"),
        ("x.tolist()", "host sync"),
        ("x.nonzero()", "host sync"),
        ("x[x > 0]", "host sync"),
        ("x.cpu()", "host sync"),
        ("torch.ones(4).to(x.device)", "host sync"),
        ("x.copy_(torch.ones(4))", "host sync"),
        ("torch.tensor([1.0], device=x.device)", "host sync"),
    ],
)
def test_a_fault_is_found(statement, fault):
    with pytest.raises(RankFailure, match=f"AssertionError: {fault}"):
        run(statement)


@pytest.mark.parametrize(
    "statement",
    [
        "x * torch.tensor(2.0)",
        "x[torch.arange(2, device=x.device)]",
        "x.copy_(torch.ones(4), non_blocking=True)",
        "torch.ones(4).to(x.device, non_blocking=True)",
        "dist.all_reduce(x, async_op=True).wait()",
    ],
)
def test_what_a_gpu_runs_without_a_sync_passes(statement):
    run(statement)
