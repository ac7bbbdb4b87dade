"""AdamW, Adam and SGD over the parts of the parameters that this rank owns.

The updates are the fused kernels of `torch.optim`. Called directly they also clip, and skip a
non-finite step, in the same pass and with no value leaving the device.
"""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from .buckets import Share
from .errors import UsageError
from .layout import Entry
from .mesh import Mesh
from .model import Model
from .schedule import learning_rate

NORM_CHUNK = 2**18
"""In float32 on the CPU, the norm of 30M elements is off by 1e-3; by chunks of this size, 1e-6."""


@dataclass(frozen=True)
class StepResult:
    """The same on every rank. Reading a tensor's value waits for the step to finish."""

    loss: Tensor
    grad_norm: Tensor
    lr: float


@dataclass
class _Group:
    """Shares with the same rate and decay, as the lists that the fused kernels take."""

    weights: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    moments: dict[str, list[Tensor]] = field(default_factory=dict)


class Optimizer:
    def __init__(self, mesh: Mesh, model: Model, settings: Mapping[str, Any]) -> None:
        self._mesh = mesh
        self._model = model
        self._settings = settings
        self._options = options = settings["optimizer"]
        self.steps = 0
        """Steps taken, skipped ones included: the position in the schedule."""
        self.updates = torch.zeros((), device=mesh.device)
        """Steps that changed the weights, for Adam's bias correction."""
        self.moments: list[tuple[str, Share, Tensor]] = []
        """The state, as (kind, share, a tensor laid out like the share)."""

        rules = parameter_rules(options, model.entries)
        self._groups: dict[tuple[float, float], _Group] = {}
        self._counted = [torch.zeros(1, device=mesh.device)]  # a rank may have nothing to train
        for share in model.shares:
            if share.grads is None:
                continue
            group = self._groups.setdefault(rules[share.name], _Group())
            group.weights.append(share.weights)
            group.grads.append(share.grads)
            for kind in moment_kinds(options):
                moment = torch.zeros_like(share.weights)
                group.moments.setdefault(kind, []).append(moment)
                self.moments.append((kind, share, moment))
            # Replicas divide the norm among them, so each element is counted once.
            counted = share.grads
            for axis in share.replicas:
                counted = counted.tensor_split(axis.size)[axis.index]
            if counted.numel():
                self._counted += counted.split(NORM_CHUNK)

    def step(self, loss: Tensor | None) -> StepResult:
        """Update the weights from the summed gradients, and zero those for the next step.

        `loss` is this rank's part of the step's loss, or None on a stage that has none.
        """
        squares = torch.stack(torch._foreach_norm(self._counted)).square().sum()
        if loss is None or self._mesh["tp"].index:
            loss = torch.zeros_like(squares)
        totals = torch.stack([loss.to(squares.dtype), squares])
        self._mesh.sum(totals)
        loss, norm = totals[0], totals[1].sqrt()

        skip = totals.isfinite().all().logical_not().float()
        limit = self._settings["train"]["grad_clip"]
        divisor = None if limit is None else ((norm + 1e-6) / limit).clamp(min=1.0).float()
        self.steps += 1
        self.updates += 1 - skip
        lr = learning_rate(self.steps, self._settings)
        update = self._sgd if self._options["name"] == "sgd" else self._adam
        for (lr_scale, decay), group in self._groups.items():
            update(group, lr=lr * lr_scale, weight_decay=decay, grad_scale=divisor, found_inf=skip)
        self._model.zero_grads()
        return StepResult(loss, norm, lr)

    def _adam(self, group: _Group, **arguments: Any) -> None:
        kernel = torch._fused_adamw_ if self._options["name"] == "adamw" else torch._fused_adam_
        kernel(
            group.weights,
            group.grads,
            group.moments["exp_avg"],
            group.moments["exp_avg_sq"],
            [],
            [self.updates] * len(group.weights),
            beta1=self._options["betas"][0],
            beta2=self._options["betas"][1],
            eps=self._options["eps"],
            amsgrad=False,
            maximize=False,
            **arguments,
        )

    def _sgd(self, group: _Group, **arguments: Any) -> None:
        torch._fused_sgd_(
            group.weights,
            group.grads,
            group.moments.get("momentum_buffer", []),
            momentum=self._options["momentum"],
            dampening=0.0,
            nesterov=False,
            maximize=False,
            is_first_step=False,  # without dampening, a zeroed buffer gives the same first step
            **arguments,
        )


def moment_kinds(options: Mapping[str, Any]) -> Sequence[str]:
    """The tensors that the optimizer keeps for each parameter, by `torch.optim`'s names."""
    if options["name"] == "sgd":
        return ["momentum_buffer"] if options["momentum"] else []
    return ["exp_avg", "exp_avg_sq"]


def parameter_rules(
    options: Mapping[str, Any], entries: Mapping[str, Entry]
) -> dict[str, tuple[float, float]]:
    """Each trained parameter's (lr_scale, weight_decay). The last group that matches it wins.

    `options` are the `optimizer` settings. Raises `UsageError` for a group that matches nothing.
    """
    trained = {name: entry for name, entry in entries.items() if entry["role"] == "trainable"}
    decays = {
        name: options["weight_decay"] if len(entry["shape"]) >= 2 else 0.0
        for name, entry in trained.items()
    }
    rules = {name: (1.0, decay) for name, decay in decays.items()}
    for group in options["groups"]:
        pattern = group["match"]
        matches = [
            name
            for name, entry in trained.items()
            if any(fnmatchcase(alias, pattern) for alias in (name, *entry["aliases"]))
        ]
        if not matches:
            examples = difflib.get_close_matches(pattern, trained, n=3, cutoff=0)
            raise UsageError(
                f"`{pattern}` matches no trained parameter",
                at="optimizer.groups",
                note="the nearest names are " + ", ".join(f"`{name}`" for name in examples),
                help="a pattern must match a whole name; `*` stands for any text",
            )
        decay = group.get("weight_decay")
        for name in matches:
            rules[name] = group.get("lr_scale", 1.0), decays[name] if decay is None else decay
    return rules
