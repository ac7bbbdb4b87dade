"""The user's own module, differentiated on the CPU by autograd."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.compiler.check import dropout
from shardwright.compiler.check.balance import Balance, Choices
from shardwright.compiler.check.boundaries import Boundary, find_boundaries
from shardwright.compiler.check.measure import Key, Sample, Values, norm
from shardwright.compiler.check.plan import Plan
from shardwright.compiler.check.taps import Taps
from shardwright.compiler.models import load_model
from shardwright.compiler.models.tensors import list_tensors
from shardwright.compiler.task import Fields, task_of
from shardwright.compiler.tuning import Tuning, tune
from shardwright.ir.diagnostics import UserError
from shardwright.ir.operators import IGNORED_TARGET

Batch = Mapping[Sample, Fields]
"""All of a step's micro-batches."""
Mode = AbstractContextManager[Any] | None
"""What the forward runs under."""


class Plain:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        base = load_model(plan.model, plan.model_folder)
        self._model = tune(base, Tuning.of(plan.settings["model"]))
        self._task = task_of(plan.settings)
        self._balance = Balance(
            self._model.module,
            plan.settings["train"]["balance_loss"],
            partial(self._task.run, self._model),
        )
        self._named = list_tensors(self._model.module)
        self._refuse_another_model()
        self.tensors = {named.name: named.tensor for named in self._named}
        self.parameters = {n.name: n.tensor for n in self._named if not n.is_buffer}

        firsts: dict[nn.Module, str] = {}
        modules = self._model.module.named_modules(remove_duplicate=False)
        self.boundaries = find_boundaries(
            plan, {path: firsts.setdefault(module, path) for path, module in modules}
        )

    def _refuse_another_model(self) -> None:
        ours = {named.name: list(named.tensor.shape) for named in self._named}
        theirs = {name: entry["shape"] for name, entry in self._plan.layout["parameters"].items()}
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise UserError(
                    f"`{self._model.name}` has changed since the program was compiled",
                    note=f"`{name}` is {ours.get(name, 'missing')} in the model "
                    f"and {theirs.get(name, 'missing')} in the program",
                    help="compile again",
                )

    def start_from(self, read: Callable[[str], Tensor | None]) -> None:
        """Take the program's values. It has none for buffers that it neither uses nor saves."""
        for named in self._named:
            values = read(named.name)
            if values is None:
                values = self._model.buffer_values.get(named.name, torch.zeros(named.tensor.shape))
            values = values.to(named.tensor.dtype)
            if not named.is_buffer:
                values = nn.Parameter(values, named.tensor.requires_grad)
            vars(values).update(vars(named.tensor))
            torch.utils.swap_tensors(named.tensor, values)  # The module may hold it in a list too.

    def run(self, batch: Batch, forward_mode: Mode = None) -> Values:
        """The forward and backward of one step, with everything that is compared."""
        tokens = sum(map(self._task.weight, batch.values())) or 1
        values: Values = {}
        masks_documents = self._plan.settings["data"].get("mask_documents")
        run = self._run_apart if masks_documents else self._run_together
        with torch.enable_grad(), dropout.without_dropout(dropout.IN_MODEL):
            for sample, micro_batch in batch.items():
                values.update(run(sample, micro_batch, tokens, forward_mode))
        losses = [values[self._loss_key(sample)] for sample in batch]
        gradients = []
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                gradients.append(norm(parameter.grad))
                values[Key("gradient", name)], parameter.grad = parameter.grad, None
        values[Key("loss")] = torch.stack(losses).double().sum() / tokens
        values[Key("gradient norm")] = torch.tensor(gradients, dtype=torch.float64).norm()
        return values

    def _run_together(self, sample: Sample, batch: Fields, count: float, mode: Mode) -> Values:
        return self._differentiate(sample, batch, Taps(*self._watched(sample)), count, mode)

    def _run_apart(self, sample: Sample, batch: Fields, count: float, mode: Mode) -> Values:
        """Each document alone. Their values are put side by side, as the program has them."""
        module, boundaries = self._watched(sample)
        by_token = [b for b in boundaries if b.taps[0].type.shape[:2] == batch["ids"].shape]
        parts: dict[Key, list[Tensor]] = defaultdict(list)
        for document, choices in self._balance.with_choices(_documents(batch)):
            taps = Taps(module, by_token, document["ids"].shape)
            found = self._differentiate(sample, document, taps, count, mode, choices)
            for key, value in found.items():
                parts[key].append(value)
        losses = parts.pop(self._loss_key(sample))
        values = {
            key: torch.cat(each, 1).reshape(*batch["ids"].shape, *each[0].shape[2:])
            for key, each in parts.items()
            if len(each) == len(losses)
        }
        return values | {self._loss_key(sample): torch.stack(losses).sum()}

    def _differentiate(
        self,
        sample: Sample,
        batch: Fields,
        taps: Taps,
        count: float,
        mode: Mode,
        choices: Choices = None,
    ) -> Values:
        """`count` is the weight of the whole step."""
        with taps, mode or nullcontext(), self._balance.watching(batch):
            outputs = self._task.run(self._model, {n: t.clone() for n, t in batch.items()})
        outputs = tuple(output.to(torch.get_default_dtype()) for output in outputs)
        loss = objective = self._task.plain_loss(outputs, batch)
        if z_loss := self._plan.settings["train"]["z_loss"]:
            log_sums = outputs[0].logsumexp(-1)[batch["targets"] != IGNORED_TARGET]
            objective = loss + z_loss * log_sums.square().sum()
        del outputs
        objective = self._balance.added_to(objective, choices)
        if objective.requires_grad:
            (objective / count).backward()
        return {self._loss_key(sample): loss.detach(), **dict(taps.values(sample))}

    def _watched(self, sample: Sample) -> tuple[nn.Module, list[Boundary]]:
        is_watched = sample.micro_batch in self._plan.watched
        return self._model.module, self.boundaries if is_watched else []

    def _loss_key(self, sample: Sample) -> Key:
        return Key("loss", len(self._plan.graph.calls) - 1, sample=sample)


def _documents(batch: Fields) -> Iterator[list[Fields]]:
    """For each sample, each of its documents as a batch of its own."""
    for row, documents in enumerate(batch["documents"]):
        lengths = documents.unique_consecutive(return_counts=True)[1].tolist()
        ids, targets = (batch[name][row, None].split(lengths, 1) for name in ("ids", "targets"))
        yield [{"ids": i, "targets": t} for i, t in zip(ids, targets, strict=True)]
