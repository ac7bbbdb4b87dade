"""`model.task=custom`: the Dataset gives named tensors, and the model returns its own loss."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwright.backends.runtime.data.batch import Staged, named
from shardwright.backends.runtime.data.named import Form, NamedDataset
from shardwright.backends.runtime.data.weighing import WEIGHT
from shardwright.compiler.data import as_user_errors
from shardwright.compiler.dataset import find_modules, with_absolute_paths
from shardwright.compiler.models import Model
from shardwright.compiler.models.user_module import FolderImports
from shardwright.compiler.task.base import Fields, Objective, Task
from shardwright.compiler.task.tables import indexed_tables
from shardwright.compiler.task.weighing import weighed
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Graph
from shardwright.ir.types import TensorType

_RETURNS = "return `loss, weight`, the loss alone, or an object or a dict with `loss`"


@dataclass(frozen=True)
class CustomTask(Task):
    form: Form

    def blank(self, micro_batches: int, samples: int) -> Staged:
        return {WEIGHT: torch.ones(micro_batches), **named(super().blank(micro_batches, samples))}

    def run(self, model: Model, batch: Fields) -> tuple[Tensor, ...]:
        """The mean loss, and its weight if the model gives one."""
        assert model.call is not None
        args, kwargs = _arguments(model, _Batch({name: batch[name] for name in self.fields}))
        loss, weight = _loss_and_weight(model.call(*args, **kwargs))
        return (loss,) if weight is None else (loss, weight)

    def objective(self, traced: Graph, model: Model) -> Objective:
        graph, weight, warnings = weighed(traced, model.buffer_values)
        body = graph.block_of(graph.calls[0]).forward
        read = {op.args[0] for op in body.ops if op.kind == "batch"}
        unread = [name for name in self.fields if name not in read]
        prepared = {"sample": self.form, "unread": unread, "tables": indexed_tables(body)}
        read |= {op.args[0] for op in weight.ops if op.kind == "batch"}
        warnings += (
            f"the loss does not depend on the items' `{n}`" for n in unread if n not in read
        )
        return Objective(graph, 0, weight, prepared, tuple(warnings))

    def weight(self, batch: Fields) -> float:
        return float(batch[WEIGHT])

    def plain_loss(self, outputs: tuple[Tensor, ...], batch: Fields) -> Tensor:
        """With the model's own weight, so that a program which has another one differs."""
        mean, weight = (*outputs, batch[WEIGHT])[:2]
        return mean * weight.detach() if weight else torch.zeros_like(mean)


def custom(settings: Mapping[str, Any]) -> CustomTask:
    form = settings["data"]["prepared"]["sample"]
    types = {n: TensorType(tuple(t["shape"]), getattr(torch, t["dtype"])) for n, t in form.items()}
    return CustomTask(types, form)


def read_sample(dataset: dict[str, Any], folder: Path) -> Form:
    """The form of the dataset's items, for which the model is traced."""
    find_modules(dataset, folder)  # It refuses what a program could not import.
    folder = folder.resolve()
    with as_user_errors("data.dataset"), FolderImports(folder):
        arguments = with_absolute_paths(dataset, folder)
        return NamedDataset(folder, arguments, "data.dataset", {}, {}).form


class _Batch(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise MissingField(f"the dataset's items have no `{name}`, only {_listed(self)}")


class MissingField(KeyError):
    __str__ = Exception.__str__  # A KeyError would quote its message.


def _listed(batch: Fields) -> str:
    return ", ".join(f"`{name}`" for name in batch)


def _arguments(model: Model, batch: _Batch) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Each field as an argument of its own if `forward` takes them so, or else the whole batch."""
    signature = inspect.signature(model.module.forward)
    is_tuple = list(batch) == [str(place) for place in range(len(batch))]
    values = tuple(batch.values())
    ways: list[tuple[tuple[Any, ...], Mapping[str, Any]]] = [(values, {}), ((values,), {})]
    if not is_tuple:
        names_a_field = not batch.keys().isdisjoint(list(signature.parameters)[1:])
        ways = [((), batch), *[((batch,), dict[str, Any]())] * (not names_a_field)]
    failures = []
    for args, kwargs in ways:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            failures.append(str(error))
        else:
            return args, kwargs
    items = f"tuples of {len(batch)}" if is_tuple else f"made of {_listed(batch)}"
    raise UserError(
        f"the model's forward cannot take the dataset's items: {failures[0]}",
        key="data.dataset",
        note=f"the items are {items}, and it takes ({', '.join(signature.parameters)})",
        help="give it one argument for the whole batch, or one for each of the items' tensors",
    )


def _loss_and_weight(output: Any) -> tuple[Tensor, Tensor | None]:
    loss: object
    if isinstance(output, Tensor):
        loss, weight = output, None
    elif isinstance(output, Mapping):
        loss, weight = output.get("loss"), output.get("weight")
    elif hasattr(output, "loss"):
        loss, weight = output.loss, getattr(output, "weight", None)
    elif isinstance(output, tuple | list) and len(output) in (1, 2):
        loss, weight = (*output, None)[:2]
    else:
        loss = weight = None
    if loss is None:
        is_hugging_face = hasattr(output, "to_tuple")
        help = (
            "give the dataset's items `labels`, and model.config.architectures a class with a head"
        )
        raise UserError(
            f"there is no loss in the `{type(output).__name__}` that the model returns",
            key="model",
            help=help if is_hugging_face else _RETURNS,
        )
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
        raise UserError(
            f"the model's loss is {_describe(loss)}, not one floating-point number in a tensor",
            key="model",
            help=f"take the mean over the micro-batch, and {_RETURNS}",
        )
    return loss.reshape(()), None if weight is None else _as_weight(weight)


def _as_weight(weight: Any) -> Tensor:
    if isinstance(weight, Real) and 0 < float(weight) < math.inf:
        return torch.full((), float(weight), dtype=torch.float32)
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_complex():
        return weight.reshape(())
    raise UserError(
        f"the weight of the model's loss is {_describe(weight)}, not one positive number",
        key="model",
        note="the second thing that the model returns is taken for the weight",
        help="return what the loss is a mean over, such as `len(labels)` or `mask.sum()`",
    )


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return repr(value) if isinstance(value, Real) else f"of type {type(value).__name__}"
