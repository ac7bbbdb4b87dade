"""Trains with DeepSpeed, in the peers' environment: FOLDER SEQ_LEN STEPS CONFIG..."""

import json
import sys
from pathlib import Path

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import GPT2LMHeadModel


def train(folder, config, samples, steps):
    model = GPT2LMHeadModel.from_pretrained(folder / "hf").train()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=str(config)
    )
    micro_batches = samples.split(engine.train_micro_batch_size_per_gpu())
    mine = iter(micro_batches[dist.get_rank() :: dist.get_world_size()])
    for _ in range(steps):
        rate, losses = engine.get_lr()[0], []
        for _ in range(engine.gradient_accumulation_steps()):
            rows = next(mine)
            logits = engine(rows[:, :-1]).logits
            loss = F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        loss = torch.stack(losses).mean()
        dist.all_reduce(loss)
        yield {"lr": rate, "loss": loss.item() / dist.get_world_size()}


if __name__ == "__main__":
    folder, seq_len, steps = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    tokens = torch.from_numpy(np.fromfile(folder / "tokens.bin", np.uint16).astype(np.int64))
    deepspeed.init_distributed("gloo")
    for config in map(Path, sys.argv[4:]):
        metrics = list(train(folder, config, tokens.unfold(0, seq_len + 1, seq_len), steps))
        if dist.get_rank() == 0:
            config.with_suffix(".metrics").write_text(json.dumps(metrics))
