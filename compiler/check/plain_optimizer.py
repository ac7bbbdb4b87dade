"""The plain model's update, by torch.optim, one parameter at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.backends.runtime.modes import is_muons
from shardwright.backends.runtime.optimizer import parameter_rules
from shardwright.backends.runtime.schedule import learning_rate
from shardwright.compiler.check.muon import PlainMuon
from shardwright.compiler.check.plan import Plan


class PlainOptimizer:
    def __init__(self, plan: Plan, parameters: Mapping[str, Tensor]) -> None:
        self._plan, self._parameters = plan, parameters
        self._rules = parameter_rules(plan.settings["optimizer"], plan.layout["parameters"])
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        self.muons: dict[str, PlainMuon] = {}
        """`update` leaves these their last half to take."""

    def update(self, name: str, gradient: Tensor, total_norm: float, step: int, done: int) -> None:
        """Clip one parameter's gradient and take torch.optim's step, after `done` updates."""
        settings, parameter = self._plan.settings, self._parameters[name]
        options, (lr_scale, decay) = settings["optimizer"], self._rules[name]
        parameter.grad = gradient
        if (limit := settings["train"]["grad_clip"]) is not None:
            nn.utils.clip_grads_with_norm_([parameter], limit, torch.tensor(total_norm))
        rate = learning_rate(step if options.get("count_skipped", True) else done + 1, settings)
        if is_muons(self._plan.layout["parameters"][name]):
            if name not in self.muons:
                self.muons[name] = PlainMuon(parameter, options, decay)
            self.muons[name].advance(gradient, lr_scale * rate)
        else:
            if name not in self._optimizers:
                self._optimizers[name] = _optimizer(options)([parameter], weight_decay=decay)
            self._optimizers[name].param_groups[0]["lr"] = lr_scale * rate
            self._optimizers[name].step()
        parameter.grad = None


def _optimizer(options: Mapping[str, Any]) -> Callable[..., torch.optim.Optimizer]:
    if options["name"] == "sgd":
        return partial(torch.optim.SGD, momentum=options["momentum"])
    kind = torch.optim.Adam if options["name"] == "adam" else torch.optim.AdamW
    return partial(kind, betas=tuple(options["betas"]), eps=options["eps"])
