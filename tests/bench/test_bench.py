import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import bench.pytorch  # noqa: F401 (imported once here, not in every rank)
from bench import table
from bench.__main__ import set_up_peers, summarize
from bench.measure import Failed, Measurement, check_losses
from bench.peer import train
from bench.prepare import write_inputs
from tests.support.ranks import run_ranks

TINY = table.WORKLOADS["tiny"]
STEPS = 3
PYTORCH_PEERS = [name for name, peer in table.PEERS.items() if "bench.pytorch:" in peer.trainer]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    write_inputs(folder, TINY, STEPS)
    return folder


@pytest.fixture(scope="module")
def plain_losses(folder):
    """One process training on the file's first batch again and again."""
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    optimizer = torch.optim.AdamW(
        model.parameters(), table.LEARNING_RATE, table.BETAS, weight_decay=0
    )
    tokens = torch.tensor(np.fromfile(folder / "tokens.bin", np.uint16).tolist())
    batch = tokens[: TINY.global_batch * TINY.sequence + 1]
    losses = []
    for _ in range(STEPS):
        logits = model(batch[:-1].view(-1, TINY.sequence)).logits
        loss = F.cross_entropy(logits.flatten(0, 1), batch[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), table.GRADIENT_CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("peer", PYTORCH_PEERS)
def test_a_peer_trains_as_one_process_does(peer, folder, plain_losses):
    def rank():
        dist.init_process_group("gloo")
        return [step["loss"] for step in train(peer, TINY, folder, STEPS)]

    for losses in run_ranks(table.RANKS, rank, strict=False):
        assert losses == pytest.approx(plain_losses, rel=1e-4)


@pytest.mark.parametrize("theirs", [[9.0, 8.1], [9.0], [9.0, float("nan")]])
def test_other_losses_void_a_comparison(theirs):
    check_losses([9.0, 8.0], [9.0, 8.0001])
    with pytest.raises(Failed, match="losses differ"):
        check_losses([9.0, 8.0], theirs)


def test_ratios_are_taken_within_a_round():
    def measured(seconds, *gigabytes):
        return Measurement([], [99] * table.WARM_UP_STEPS + [seconds], [n * 1e9 for n in gigabytes])

    rounds = [
        {"ours": measured(ours, 1, 0.5), "ddp": measured(peer, 1, 2)}
        for ours, peer in [(1, 3), (2, 2), (4, 8)]
    ]
    cells = ["2.000", "3.000", "2.00x", "1.00-3.00", "1.00", "2.00", "0.50"]
    assert summarize(rounds, "ddp") == cells


def test_a_missing_interpreter_is_named(tmp_path):
    with pytest.raises(Failed, match="nowhere cannot run the peers"):
        set_up_peers(tmp_path / "nowhere", ["ddp"])
