"""The experts' balance loss as docs/experts.md states it, from what the routers return."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def balance_term(module, targets, weight):
    """Around the forward of transformers' model. Yields a function that gives the weighted term."""
    calls = defaultdict(list)

    def note(router, args, returned):
        logits, _, chosen = returned
        is_sigmoid = hasattr(router, "e_score_correction_bias")
        scores = logits.sigmoid() if is_sigmoid else logits.softmax(-1)
        calls[router].append((scores / scores.sum(-1, keepdim=True), chosen))

    def term():
        counted, total = targets >= 0, 0.0
        for parts in calls.values():  # one for each document that ran alone
            layer = (
                torch.cat(each).unflatten(0, targets.shape) for each in zip(*parts, strict=True)
            )
            for probabilities, chosen, counts in zip(*layer, counted, strict=True):
                if counts.any():
                    experts, picks = probabilities.shape[-1], chosen[counts].flatten()
                    shares = picks.bincount(minlength=experts) / len(picks)
                    loss = experts * shares @ probabilities[counts].mean(0)
                    total = total + loss * counts.sum() / counted.sum()
        return weight * total

    with ExitStack() as hooks:
        for each in module.modules() if weight else ():
            if type(each).__name__.endswith("Router"):
                hooks.enter_context(each.register_forward_hook(note))
        yield term
