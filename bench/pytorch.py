"""PyTorch's own ways to train on several ranks, each set up for speed and low memory."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from bench import table
from bench.table import Workload


class DataParallel:
    """Gradient accumulation, clipping and fused AdamW around a model that averages gradients."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = fused_adamw(model)

    def accumulating(self) -> AbstractContextManager[None]:
        """The context of every micro-batch but the last."""
        return nullcontext()

    def step(self, micro_batches: Sequence[Tensor]) -> float:
        mine = share_of_rank(micro_batches)
        total = torch.zeros(())
        for rows in mine:
            with nullcontext() if rows is mine[-1] else self.accumulating():
                loss = next_token_loss(self.model, rows) / len(mine)
                loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(self.model.parameters(), table.GRADIENT_CLIP, foreach=True)
        self.optimizer.step()
        self.zero_grad()
        return mean_over_ranks(total)

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()


class DDP(DataParallel):
    """One reduction in a step, with the gradients living in its buckets."""

    model: DistributedDataParallel

    def __init__(self, model_folder: Path, workload: Workload) -> None:
        model = build_on_meta(model_folder)
        load_weights(model, model_folder)
        super().__init__(
            DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
        )

    def accumulating(self) -> AbstractContextManager[None]:
        return self.model.no_sync()

    def zero_grad(self) -> None:
        # Dropping the views would allocate every gradient anew and copy it into its bucket.
        self.optimizer.zero_grad(set_to_none=False)


class FSDP2(DataParallel):
    """Each layer a unit, sharded before any weight exists."""

    reshard_after_forward: bool | None = None
    """None is the default: the layers do, and the root does not."""

    def __init__(self, model_folder: Path, workload: Workload) -> None:
        model = build_on_meta(model_folder)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=self.reshard_after_forward)
        load_weights(model, model_folder)
        super().__init__(model)


class FSDP2Gathered(FSDP2):
    """One gather and one reduction of each unit in a step."""

    reshard_after_forward = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._set_last_micro_batch(False)
        yield
        self._set_last_micro_batch(True)

    def _set_last_micro_batch(self, last: bool) -> None:
        assert isinstance(self.model, FSDPModule)
        self.model.set_requires_gradient_sync(last)
        self.model.set_reshard_after_backward(last)
        self.model.set_is_last_backward(last)


def fused_adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        model.parameters(), table.LEARNING_RATE, table.BETAS, weight_decay=0, fused=True
    )


def share_of_rank(micro_batches: Sequence[Tensor]) -> Sequence[Tensor]:
    return micro_batches[dist.get_rank() :: dist.get_world_size()]


def next_token_loss(model: nn.Module, rows: Tensor) -> Tensor:
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def mean_over_ranks(loss: Tensor) -> float:
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def build_on_meta(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """Read one tensor at a time, so that loading does not set the peak of memory."""
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # its table is not saved
    for name, parameter in model.named_parameters():
        value = read_weight(folder, name)
        if isinstance(parameter, DTensor):
            value = distribute_tensor(
                value, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        parameter.copy_(value)


def read_weight(folder: Path, name: str) -> Tensor:
    with safe_open(folder / "model.safetensors", "pt") as file:
        return file.get_tensor(name)
