"""Files of weights: safetensors or PyTorch's own format, in one piece or in shards."""

import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from .errors import UsageError
from .stacks import read_stacked, stacked_keys, stacked_shape

# What a folder is searched for, best first.
FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PYTORCH_SUFFIXES = (".bin", ".pt", ".pth")
_MOST_MAPPED = 2**26


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    is_float: bool


class WeightFiles:
    """The tensors in a file, in the shards that an index names, or in a folder that has either."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, StoredTensor] = {}
        self._mapped: tuple[Path, dict[str, torch.Tensor]] | None = None
        self._bytes_mapped = 0
        for file in list_files(path):
            with _reading(file):
                self.tensors.update(self._list_tensors(file))

    def find(self, key: str) -> StoredTensor | None:
        """A tensor that is stored, or a stack of several; see stacks.py."""
        if key in self.tensors or not (items := stacked_keys(key, self.tensors)):
            return self.tensors.get(key)
        parts = [[self.tensors[part] for part in item] for item in items]
        shape = stacked_shape([[part.shape for part in item] for item in parts])
        is_float = all(part.is_float for item in parts for part in item)
        return StoredTensor(parts[0][0].file, shape, is_float) if shape else None

    def read(self, key: str, box: tuple[slice, ...] = ()) -> torch.Tensor:
        """Part of a tensor, in the file's dtype. It may be a view of the mapped file."""
        if key not in self.tensors and (stack := self.find(key)):
            items = stacked_keys(key, self.tensors)
            lengths = [self.tensors[part].shape[0] for part in items[0]]
            box = box or tuple(slice(0, size) for size in stack.shape)
            return read_stacked(items, box, lengths, self.read)
        file = self.tensors[key].file
        if file.suffix in _PYTORCH_SUFFIXES:
            tensor = self._state_dict(file)[key]
            self._bytes_mapped += tensor[box].nbytes
            return tensor[box]
        # Opened anew each time, so that the pages read do not stay with the process.
        with _reading(file), safe_open(file, framework="pt") as reader:
            return reader.get_slice(key)[box] if box else reader.get_tensor(key)

    def _state_dict(self, file: Path) -> dict[str, torch.Tensor]:
        """Pages that were read stay with the process until the file is mapped anew."""
        if not self._mapped or self._mapped[0] != file or self._bytes_mapped > _MOST_MAPPED:
            self._mapped, self._bytes_mapped = (file, _map_state_dict(file)), 0
        return self._mapped[1]

    def _list_tensors(self, file: Path) -> dict[str, StoredTensor]:
        if file.suffix in _PYTORCH_SUFFIXES:
            return {
                key: StoredTensor(file, tuple(tensor.shape), tensor.is_floating_point())
                for key, tensor in self._state_dict(file).items()
            }
        with safe_open(file, framework="pt") as reader:
            keys = reader.keys()
            parts = {key: reader.get_slice(key) for key in keys}
            return {
                key: StoredTensor(file, tuple(part.get_shape()), "F" in part.get_dtype())
                for key, part in parts.items()
            }


def find_moved(compiled: str) -> Path:
    """Weights that the compiler found in its Hugging Face cache may be in this machine's."""
    path = Path(compiled)
    if path.exists() or path.parent.name != "snapshots":
        return path
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.getenv("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    here = cache.joinpath(*path.parts[-3:])  # the same model, at the same commit
    return here if here.exists() else path


def list_files(path: Path) -> list[Path]:
    """The files of tensors that `path` stands for."""
    if path.is_dir():
        found = [path / name for name in FILE_NAMES if (path / name).exists()]
        if not found:
            raise UsageError(
                f"there are no weights in {path}", note=f"looked for {', '.join(FILE_NAMES)}"
            )
        path = found[0]
    if path.suffix != ".json":
        return [path]
    with _reading(path):
        index = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise UsageError(f"{path} is not an index of weights: it has no `weight_map`")
    return [path.parent / name for name in sorted(set(index["weight_map"].values()))]


def _map_state_dict(file: Path) -> dict[str, torch.Tensor]:
    convert = "save the model's `state_dict()` with `safetensors.torch.save_file`"
    try:
        state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"cannot read the weights in {file}",
            note="it is damaged, older than PyTorch 1.6, or holds objects other than tensors",
            help=convert,
        ) from error
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise UsageError(f"{file} is not a mapping of names to tensors", help=convert)
    return {key: tensor.detach() for key, tensor in state.items()}


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    if not file.exists():
        raise UsageError(
            f"the starting weights are missing: {file} does not exist",
            help="say where they are with model.weights=PATH",
        )
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"cannot read the weights in {file}", note=str(error)) from error
