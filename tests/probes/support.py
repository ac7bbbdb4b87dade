import json

import numpy as np
import torch
import torch.nn.functional as F

from tests.support.oracle import read_outcome


def metrics(out, run="run"):
    return [json.loads(line) for line in (out / run / "metrics.jsonl").read_text().splitlines()]


def samples(tokens, length):
    return torch.from_numpy(tokens.astype(np.int64)).unfold(0, length + 1, length)


def plain_loss(module, batch):
    output = module(batch[:, :-1].contiguous())
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), batch[:, 1:].flatten())


def assert_trained_alike(out, other):
    ours, theirs = read_outcome(out), read_outcome(other)
    assert (ours.losses, ours.grad_norms) == (theirs.losses, theirs.grad_norms)
    assert all(torch.equal(ours.weights[name], weight) for name, weight in theirs.weights.items())
