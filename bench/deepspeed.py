"""DeepSpeed's ZeRO on the CPU, each stage set up for speed and low memory.

Run as a module, it builds DeepSpeed's C++ extensions, so that no measured launch has to.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import CPUAdamBuilder, ShareMemCommBuilder
from torch import Tensor, nn

# Not an Auto class: that would import the model inside `zero.Init`, whose patches break the import.
from transformers import LlamaConfig, LlamaForCausalLM

from bench import table
from bench.pytorch import (
    build_on_meta,
    fused_adamw,
    load_weights,
    mean_over_ranks,
    next_token_loss,
    read_weight,
    share_of_rank,
)
from bench.table import Workload

BUCKET = 10**7
"""Elements. The default, 5e8, is larger than these models."""


class Zero1:
    """The optimizer's state is sharded."""

    stage = 1

    def __init__(self, model_folder: Path, workload: Workload) -> None:
        deepspeed.init_distributed("gloo")
        config = {
            "train_batch_size": workload.global_batch,
            "train_micro_batch_size_per_gpu": workload.micro_batch,
            "gradient_clipping": table.GRADIENT_CLIP,
            "zero_optimization": self.zero_settings(workload),
        }
        model = self.load_model(model_folder, config)
        self.engine, *_ = deepspeed.initialize(
            model=model, optimizer=self.make_optimizer(model), config=config
        )

    def zero_settings(self, workload: Workload) -> dict[str, Any]:
        return {"stage": self.stage, "reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET}

    def load_model(self, folder: Path, config: dict[str, Any]) -> nn.Module:
        model = build_on_meta(folder)
        load_weights(model, folder)
        return model

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return fused_adamw(model)

    def step(self, micro_batches: Sequence[Tensor]) -> float:
        mine = share_of_rank(micro_batches)
        total = torch.zeros(())
        for rows in mine:
            loss = next_token_loss(self.engine, rows)
            self.engine.backward(loss)
            self.engine.step()  # updates only after the last micro-batch
            total += loss.detach()
        return mean_over_ranks(total / len(mine))


class Zero2(Zero1):
    """Gradients are sharded too."""

    stage = 2


class ZeroOffload(Zero2):
    """Gradients and the optimizer's state are on the host, with DeepSpeed's own CPU Adam."""

    def zero_settings(self, workload: Workload) -> dict[str, Any]:
        return super().zero_settings(workload) | {"offload_optimizer": {"device": "cpu"}}

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return DeepSpeedCPUAdam(
            model.parameters(), lr=table.LEARNING_RATE, betas=table.BETAS, weight_decay=0
        )


class Zero3(Zero1):
    """Weights are sharded too, each as it is made."""

    stage = 3

    def zero_settings(self, workload: Workload) -> dict[str, Any]:
        settings = super().zero_settings(workload)
        if workload.lean:  # smaller buckets than these raised the peak
            settings |= {
                "stage3_max_reuse_distance": 0,
                "stage3_prefetch_bucket_size": 0,
                "stage3_max_live_parameters": BUCKET,
                "sub_group_size": BUCKET,
            }
        return settings

    @torch.no_grad()
    def load_model(self, folder: Path, config: dict[str, Any]) -> nn.Module:
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = LlamaForCausalLM(
                LlamaConfig.from_pretrained(folder, attn_implementation="sdpa")
            )
        for name, parameter in model.named_parameters():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                if dist.get_rank() == 0:
                    parameter.copy_(read_weight(folder, name))
        return model


if __name__ == "__main__":
    for builder in (ShareMemCommBuilder(), CPUAdamBuilder()):
        if builder.is_compatible():
            builder.load()
