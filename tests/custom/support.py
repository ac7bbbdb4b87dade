"""The oracle for a model with its own loss: plain PyTorch on each whole global batch."""

import copy
from dataclasses import dataclass

import torch
from torch.utils.data import default_collate

from tests.custom import nets
from tests.support.oracle import Case, Outcome, module_case

WORTH = ("image", "label", "labels", "worth", "unused")


@dataclass
class CustomCase(Case):
    seq_len: int = 256
    dataset: dict | None = None
    """The arguments of `nets.Pictures`."""

    def data(self):
        return {
            "dataset": {"_target_": f"{nets.__name__}.Pictures", **self.dataset},
            "shuffle": False,
        }

    def loss(self, module, indices):
        items = nets.Pictures(**self.dataset)
        batch = default_collate([items[index] for index in indices])
        if isinstance(batch, list):
            output = module(*batch)
        else:
            batch = {n: t.float() if t.is_floating_point() else t for n, t in batch.items()}
            output = module(batch) if type(module) is nets.Classifier else module(**batch)
        if isinstance(output, tuple | dict):
            return output[0 if isinstance(output, tuple) else "loss"]
        return getattr(output, "loss", output)

    def reference(self, config):
        module, outcome = copy.deepcopy(self.module).train(), Outcome([], [], {})
        optimizer = torch.optim.SGD(module.parameters(), self.lr)
        for indices in torch.arange(self.steps * self.global_batch).view(self.steps, -1).tolist():
            optimizer.zero_grad()
            (loss := self.loss(module, indices)).backward()
            grads = [p.grad.double().norm() for p in module.parameters() if p.grad is not None]
            optimizer.step()
            outcome.losses.append(loss.item())
            outcome.grad_norms.append(torch.stack(grads).norm().item())
        outcome.weights = {name: p.detach() for name, p in module.named_parameters()}
        return outcome


def custom_case(folder, name="Classifier", dataset=None, **arguments):
    torch.manual_seed(0)
    model = {"task": "custom", "module": {"_target_": f"{nets.__name__}.{name}", **arguments}}
    case = module_case(folder, getattr(nets, name)(**arguments), model)
    return CustomCase(folder, case.module, case.model, dataset=dataset or {"keys": WORTH})
