"""PyTorch's own ways to train on several ranks, each set up for speed and low memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from bench import table


class DataParallel:
    """Gradient accumulation, clipping and fused AdamW around a model that averages gradients."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(
            model.parameters(), table.LEARNING_RATE, table.BETAS, weight_decay=0, fused=True
        )

    def accumulating(self) -> AbstractContextManager[None]:
        """The context of every micro-batch but the last."""
        return nullcontext()

    def step(self, micro_batches: Sequence[Tensor]) -> float:
        mine = micro_batches[dist.get_rank() :: dist.get_world_size()]
        total = torch.zeros(())
        for rows in mine:
            with nullcontext() if rows is mine[-1] else self.accumulating():
                logits = self.model(rows[:, :-1]).logits
                loss = F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()) / len(mine)
                del logits
                loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(self.model.parameters(), table.GRADIENT_CLIP, foreach=True)
        self.optimizer.step()
        self.zero_grad()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()


class DDP(DataParallel):
    """One reduction in a step, with the gradients living in its buckets."""

    model: DistributedDataParallel

    def __init__(self, model_folder: Path) -> None:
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

    def __init__(self, model_folder: Path) -> None:
        model = build_on_meta(model_folder)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
        load_weights(model, model_folder)
        super().__init__(model)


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
        with safe_open(folder / "model.safetensors", "pt") as file:
            value = file.get_tensor(name)
        if isinstance(parameter, DTensor):
            value = distribute_tensor(
                value, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        parameter.copy_(value)
