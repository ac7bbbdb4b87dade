"""Matches the tensors in a file of weights with the model's, before anything is launched."""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.weight_files import WeightFiles
from shardwright.compiler.models.tensors import NamedTensor, list_tensors
from shardwright.ir.diagnostics import UserError, nearest

_COMPARED_AT_ONCE = 2**22  # elements
Rename = Callable[[Iterable[str]], dict[str, str]]


@dataclass(frozen=True)
class SavedWeights:
    files: WeightFiles
    keys: dict[str, str]
    """For each tensor that the files supply, by its first name, its key in them."""

    def read(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        return self.files.read(key).to(dtype, copy=True)


def match_weights(
    path: Path,
    tensors: list[NamedTensor],
    *,
    setting: str,
    rename: Rename | None = None,
    head: Container[str] = (),
) -> SavedWeights:
    """Finds every parameter in `path`, which the config key `setting` led to.

    `rename` maps names in the model to keys in the files, and drops keys of no use. Without it,
    each key must be a name in the model. The parameters of `head` may be absent or of other sizes.
    """
    files, key_of = _open(path, setting, rename)
    known = {name for named in tensors for name in named.names}
    unused = [key for name, key in key_of.items() if name not in known]

    keys, missing = {}, []
    for named in tensors:
        found = [key_of[name] for name in named.names if name in key_of]
        if named.name in head and not any(_fits(files, key, named) for key in found):
            continue
        if found and named.persistent:
            _check_tensor(files, found, named, setting)
            keys[named.name] = found[0]
        elif not named.is_buffer:
            missing.append(named.name)
    if missing:
        similar = nearest(missing[0], unused)
        raise UserError(
            f"{path} lacks {_listed(missing)}",
            key=setting,
            note=similar and f"it has `{similar}`, which the model does not",
            help="use the weights of this model, at these sizes",
        )
    if unused and not rename:
        raise UserError(
            f"{path} has {_listed(unused)}, which the model does not",
            key=setting,
            help="use the weights of this model, at these sizes",
        )
    return SavedWeights(files, keys)


def untie_as_saved(module: nn.Module, path: Path, setting: str, rename: Rename | None) -> None:
    """Gives a parameter of its own to each name of a tied one whose saved values are others."""
    files, key_of = _open(path, setting, rename)
    for named in (each for each in list_tensors(module) if each.aliases and not each.is_buffer):
        saved = [n for n in named.names if n in key_of and _fits(files, key_of[n], named)]
        shape = tuple(named.tensor.shape)
        for name in saved[1:]:
            if not _are_equal(files, key_of[saved[0]], key_of[name], shape):
                owner, _, attribute = name.rpartition(".")
                own = nn.Parameter(torch.empty(shape, device="meta"), named.tensor.requires_grad)
                setattr(module.get_submodule(owner), attribute, own)


def _open(path: Path, setting: str, rename: Rename | None) -> tuple[WeightFiles, dict[str, str]]:
    """The files, and the key in them for each of the model's names."""
    try:
        files = WeightFiles(path)
    except UsageError as error:
        raise UserError(error.message, key=setting, note=error.note, help=error.help) from None
    return files, rename(files.tensors) if rename else {key: key for key in files.tensors}


def _fits(files: WeightFiles, key: str, named: NamedTensor) -> bool:
    stored = files.find(key)
    return stored is not None and stored.shape == tuple(named.tensor.shape)


def _check_tensor(files: WeightFiles, keys: list[str], named: NamedTensor, setting: str) -> None:
    shape = tuple(named.tensor.shape)
    for key in keys:
        if not (stored := files.find(key)):
            raise UserError(
                f"the matrices `{key}` in {files.path} are missing or do not fit together",
                key=setting,
                help="download the weights again",
            )
        if stored.shape != shape:
            raise UserError(
                f"`{key}` is {list(stored.shape)} in {files.path}, but {list(shape)} in the model",
                key=setting,
                help="give the model the sizes that these weights were saved with",
            )
        if not named.is_buffer and named.tensor.is_floating_point() and not stored.is_float:
            raise UserError(
                f"`{key}` holds integers in {files.path}",
                key=setting,
                help="use weights that are not quantised",
            )
    for key in keys[1:]:
        if not _are_equal(files, keys[0], key, shape):
            raise UserError(
                f"the model ties `{key}` to `{keys[0]}`, but they differ in {files.path}",
                key=setting,
                help="untie them (for a Hugging Face model, with "
                "`model.config.tie_word_embeddings=false`), or keep only one in the file",
            )


def _are_equal(files: WeightFiles, first: str, second: str, shape: tuple[int, ...]) -> bool:
    boxes: list[tuple[slice, ...]] = [()]
    if shape:
        rows = max(1, _COMPARED_AT_ONCE // max(1, math.prod(shape[1:])))
        boxes = [(slice(row, min(row + rows, shape[0])),) for row in range(0, shape[0], rows)]
    return all(
        torch.equal(files.read(first, box).float(), files.read(second, box).float())
        for box in boxes
    )


def _listed(names: list[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
