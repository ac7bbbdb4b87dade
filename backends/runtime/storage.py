"""Boxes of named tensors, written and read through torch.distributed.checkpoint."""

import math
import pickle
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import (
    create_read_items_for_chunk_list,
)

from .boxes import Box


class Piece(NamedTuple):
    """What one rank has of the tensor `name`, whose unsharded shape is `shape`."""

    name: str
    shape: Sequence[int]
    boxes: Sequence[Box]
    flat: Tensor


def write_pieces(folder: Path, pieces: Iterable[Piece], *, alone: bool) -> None:
    """Called by all ranks. A box that several of them hold is written by one."""
    writer = _Writer(folder, per_thread_copy_ahead=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said of `no_dist`
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(pieces), no_dist=alone)


def read_pieces(folder: Path, metadata: dcp.Metadata, pieces: Iterable[Piece]) -> None:
    """Fill the pieces from whichever stored boxes overlap theirs. Needs no other rank."""
    planner = _LoadPlanner(metadata, pieces)
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    reader.read_data(planner.create_local_plan(), planner).wait()


def read_metadata(folder: Path) -> dcp.Metadata:
    """The index of a folder, checked against its files, and read without running code from it."""
    with (folder / ".metadata").open("rb") as file:
        metadata: dcp.Metadata = _MetadataUnpickler(file).load()
    for name, stored in metadata.state_dict_metadata.items():
        if not isinstance(stored, dcp.TensorStorageMetadata):
            raise pickle.UnpicklingError(f"`{name}` is not a tensor")
        if sum(math.prod(chunk.sizes) for chunk in stored.chunks) != math.prod(stored.size):
            raise ValueError(f"parts of `{name}` are missing")
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    for place in metadata.storage_data.values():
        if sizes.get(place.relative_path, 0) < place.offset + place.length:
            raise ValueError(f"`{place.relative_path}` is missing or cut short")
    return metadata


class _MetadataUnpickler(pickle.Unpickler):
    """A pickle can call anything that it names, so only the index's own records may be named."""

    ALLOWED = frozenset(
        {
            "torch.Size",
            "torch.serialization._get_layout",
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
            "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
            "torch.distributed.checkpoint.metadata.Metadata",
            "torch.distributed.checkpoint.metadata.MetadataIndex",
            "torch.distributed.checkpoint.metadata.TensorProperties",
            "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and f"{module}.{name}" not in self.ALLOWED:
            raise pickle.UnpicklingError(f"its index names `{module}.{name}`, which is not allowed")
        return super().find_class(module, name)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leave the folder's path and a random id out of the index."""


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Iterable[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._items: list[dcp.WriteItem] = []
        self._views: dict[MetadataIndex, Tensor] = {}
        for name, shape, boxes, flat in pieces:
            for box in boxes:
                index = MetadataIndex(name, box.offsets)
                data = TensorWriteData(_chunk(box), TensorProperties(flat.dtype), torch.Size(shape))
                self._items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._views[index] = box.view(flat)

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        # The writer copies any view of a larger storage, and keeps the copies to the end. Through
        # DLPack the same memory is a storage of its own.
        return torch.from_dlpack(self._views[index].cpu().contiguous())


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, metadata: dcp.Metadata, pieces: Iterable[Piece]) -> None:
        super().__init__()
        self._items: list[dcp.ReadItem] = []
        self._views: dict[MetadataIndex, Tensor] = {}
        for name, _, boxes, flat in pieces:
            stored = metadata.state_dict_metadata[name]
            assert isinstance(stored, dcp.TensorStorageMetadata)
            self._items += create_read_items_for_chunk_list(name, stored, list(map(_chunk, boxes)))
            self._views |= {MetadataIndex(name, box.offsets): box.view(flat) for box in boxes}

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(self._items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._views[index]


def _chunk(box: Box) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
