"""A Dataset of named tensors, for a model that computes its own loss."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UsageError
from .dataset import Items

Form = dict[str, dict[str, Any]]
"""The `shape` and `dtype` of each of a sample's tensors, as JSON."""
Tables = Mapping[str, Sequence[Mapping[str, Any]]]
"""What the model indexes with a tensor: each table's `size`, its `noun`, and what is `ignored`."""

_ITEMS = "return a dict, or a tuple, of tensors, arrays and numbers"
_ALIKE = "the program is compiled for one form: pad, crop or convert each item to it"


class NamedDataset(Items):
    """Every item must have this `form`, or else that of the first."""

    seq_len = 1

    def __init__(
        self, folder: Path, arguments: Mapping[str, Any], key: str, form: Form, tables: Tables
    ) -> None:
        self.form, self._tables = form, tables
        super().__init__(folder, arguments, key)

    def _contents(self, sample: Mapping[str, Tensor]) -> bytes:
        flat = (sample[name].contiguous().view(-1) for name in sorted(sample))
        return b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in flat)

    def _sample(self, item: Any, place: str) -> dict[str, Tensor]:
        try:
            sample = {name: _tensor(name, value) for name, value in _entries(item).items()}
        except TypeError as error:
            raise UsageError(f"cannot use {place}: {error}", at=self._key, help=_ITEMS) from None
        found = {name: _form_of(tensor) for name, tensor in sample.items()}
        self.form = self.form or found
        if found != self.form:
            raise UsageError(
                f"{place} {_difference(found, self.form)}",
                at=self._key,
                note="the first training item had " + describe_form(self.form),
                help=_ALIKE,
            )
        self._check_indices(sample, place)
        return {name: sample[name] for name in self.form}

    def _check_indices(self, sample: Mapping[str, Tensor], place: str) -> None:
        """On a GPU, one that is out of range would end the job with no word of its source."""
        for name, tables in self._tables.items():
            values = sample[name].numpy()
            for table in tables:
                is_outside = (values < 0) | (values >= table["size"])
                if (outside := values[is_outside & (values != table["ignored"])]).size:
                    raise UsageError(
                        f"{place} has {outside[0]} in `{name}`, "
                        f"but the model has {table['size']:,} {table['noun']} for it",
                        at=self._key,
                        help="number them from 0, or give the model more",
                    )


def describe_form(form: Form) -> str:
    return ", ".join(f"`{name}` {_describe(each)}" for name, each in form.items())


def _entries(item: Any) -> Mapping[str, Any]:
    """The parts of a plain tuple are named by their places."""
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if not isinstance(item, Mapping | tuple | list | Tensor | np.ndarray):
        raise TypeError(f"it is of type {type(item).__name__}")
    if not isinstance(item, Mapping):
        parts = item if isinstance(item, tuple | list) else [item]
        item = {str(place): part for place, part in enumerate(parts)}
    if not item:
        raise TypeError("it is empty")
    for name in item:
        if not isinstance(name, str):
            raise TypeError(f"its key {name!r} is not a string")
    return item


def _tensor(name: str, value: Any) -> Tensor:
    """A copy, since a dataset may fill the same memory for its next item."""
    try:
        tensor = torch.as_tensor(np.array(value) if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise TypeError(f"`{name}` is of type {type(value).__name__}, not a tensor") from None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError(f"`{name}` is not a dense tensor of plain numbers")
    return tensor.detach().to("cpu", copy=True)


def _form_of(tensor: Tensor) -> dict[str, Any]:
    return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}


def _describe(each: Mapping[str, Any]) -> str:
    return f"{each['dtype']}{each['shape']}"


def _difference(found: Form, wanted: Form) -> str:
    name = next(name for name in wanted | found if found.get(name) != wanted.get(name))
    if name not in found:
        return f"has no `{name}`"
    if name not in wanted:
        return f"has an extra `{name}`"
    return f"has `{name}` as {_describe(found[name])}, not {_describe(wanted[name])}"
