"""AdamW, Adam and SGD, as the fused kernels of `torch.optim`. Beside Muon, the rule is AdamW.

Called directly they also unscale, clip, and skip a non-finite step, in the same pass and with no
value leaving the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .syncs import sync


@dataclass(frozen=True)
class Step:
    """What all parameters' updates have in common. The tensors are on the device that steps."""

    lr: float
    number: Tensor
    """Counts the steps that changed the weights, for Adam's bias correction."""
    divisor: Tensor | None
    skip: Tensor

    def to(self, device: torch.device) -> "Step":
        if device == self.skip.device:
            return self
        with sync("host optimizer"):
            divisor = None if self.divisor is None else self.divisor.to(device)
            return Step(self.lr, self.number.to(device), divisor, self.skip.to(device))


def descend(step: Step, rule: tuple[float, float], tensors: Sequence[list[Tensor]]) -> None:
    """Plain SGD on updates that are already unscaled and clipped."""
    update({"name": "sgd", "momentum": 0.0}, replace(step, divisor=None), rule, tensors)


def update(
    options: Mapping[str, Any],
    step: Step,
    rule: tuple[float, float],
    tensors: Sequence[list[Tensor]],
) -> None:
    """`rule` is (lr_scale, weight_decay); `tensors` are weights, gradients and each moment."""
    weights, grads, *moments = tensors
    shared: dict[str, Any] = {
        "lr": step.lr * rule[0],
        "weight_decay": rule[1],
        "grad_scale": step.divisor,
        "found_inf": step.skip,
        "maximize": False,
    }
    if options["name"] == "sgd":
        torch._fused_sgd_(
            weights,
            grads,
            moments[0] if moments else [],
            momentum=options["momentum"],
            dampening=0.0,
            nesterov=False,
            is_first_step=False,  # without dampening, a zeroed buffer gives the same first step
            **shared,
        )
        return
    kernel = torch._fused_adam_ if options["name"] == "adam" else torch._fused_adamw_
    kernel(
        weights,
        grads,
        moments[0],
        moments[1],
        [],
        [step.number] * len(weights),
        beta1=options["betas"][0],
        beta2=options["betas"][1],
        eps=options["eps"],
        amsgrad=False,
        **shared,
    )
