"""The weights that a run starts from, one box at a time.

A tensor's `init` in layout.json has one of these:

    {"steps": [...]}              a recipe for fresh weights; see fresh.py
    {"stored": KEY}               computed by the compiler, and kept in initial.safetensors
    {"file": PATH, "key": KEY}    read from the user's files; for a stack's key see stacks.py

`model.weights` in the settings takes the place of all three, except for adapters.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .boxes import Box
from .errors import UsageError
from .fresh import replay
from .weight_files import WeightFiles, find_moved

STORED_FILE = "initial.safetensors"


class InitialWeights:
    def __init__(self, program_dir: Path, settings: dict[str, Any]) -> None:
        self._stored_path = program_dir / STORED_FILE
        self._seed = settings["train"]["seed"]
        self._weights_path = settings["model"].get("weights")
        self._files: dict[Path, WeightFiles] = {}

    def fill(
        self, name: str, entry: dict[str, Any], boxes: Iterable[Box], flat: torch.Tensor
    ) -> None:
        for box in boxes:
            box.view(flat).copy_(self.read(name, entry, box.offsets, box.sizes))

    def read(
        self, name: str, entry: dict[str, Any], offsets: tuple[int, ...], sizes: tuple[int, ...]
    ) -> torch.Tensor:
        """One box of the unsharded tensor that `entry` describes, on the CPU.

        A parameter comes in fp32 whatever dtype it computes in, since it fills a master weight.
        """
        dtype = getattr(torch, entry["dtype"])
        if dtype.is_floating_point and entry["role"] != "buffer":
            dtype = torch.float32
        box = tuple(range(start, start + size) for start, size in zip(offsets, sizes, strict=True))
        if not all(box):
            return torch.empty(sizes, dtype=dtype)
        if source := self._find_in_files(name, entry):
            files, key = source
            part = files.read(key, tuple(slice(side.start, side.stop) for side in box))
            return part.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return replay(entry["init"]["steps"], self._seed, entry["shape"], box).to(dtype)

    def _find_in_files(self, name: str, entry: dict[str, Any]) -> tuple[WeightFiles, str] | None:
        init = entry["init"]
        path = self._weights_path or (init.get("file") and find_moved(init["file"]))
        if path and entry["persistent"] and "adapts" not in entry:
            files = self._open(Path(path))
            for key in (init.get("key"), name, *entry["aliases"]):
                if key and (stored := files.find(key)):
                    _check_shape(files, key, list(stored.shape), entry["shape"])
                    return files, key
            # Files often leave out buffers; they then keep what the constructor gave them.
            if entry["role"] != "buffer" or "stored" not in init:
                raise UsageError(f"{path} has no tensor `{name}`", at="model.weights")
        if "stored" in init:
            return self._open(self._stored_path), init["stored"]
        return None

    def _open(self, path: Path) -> WeightFiles:
        if path not in self._files:
            self._files[path] = WeightFiles(path)
        return self._files[path]


def _check_shape(files: WeightFiles, key: str, found: list[int], shape: list[int]) -> None:
    if found != list(shape):
        raise UsageError(
            f"`{key}` is {found} in {files.path}, but {list(shape)} in the model",
            at="model.weights",
        )
