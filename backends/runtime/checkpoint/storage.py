"""Boxes of named tensors, written and read through torch.distributed.checkpoint."""

import math
import pickle
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import (
    create_read_items_for_chunk_list,
)

from ..boxes import Box
from ..errors import DiskError
from ..stores import Part, Piece


def write_pieces(folder: Path, pieces: Iterable[Piece], *, alone: bool) -> None:
    """Called by all ranks. A box that several of them hold is written by one."""
    writer = _Writer(folder, per_thread_copy_ahead=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said of `no_dist`
        try:
            dcp.save({}, storage_writer=writer, planner=_SavePlanner(pieces), no_dist=alone)
        except dcp.CheckpointException as error:  # raised on all ranks, with each one's failure
            cause, _ = next(iter(error.failures.values()))
            if not isinstance(cause, DiskError | OSError):
                raise
            problem = cause if isinstance(cause, DiskError) else unwritable(folder, cause)
            problem.is_shared = True
            raise problem from None


def unwritable(folder: Path, cause: OSError) -> DiskError:
    return DiskError(
        f"cannot write the checkpoint: {cause.strerror or cause}",
        at=str(folder.parent),
        note="the earlier checkpoints are untouched, and the run goes on from the last one",
        help="free that disk, or lower checkpoint.keep",
    )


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

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:  # torch.save hides a failed write behind its own clean-up
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Iterable[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._items: list[dcp.WriteItem] = []
        self._places: dict[MetadataIndex, tuple[Part, Box]] = {}
        self._scratch = torch.empty(0, dtype=torch.uint8)
        for piece in pieces:
            part, shape = piece.part, torch.Size(piece.shape)
            for box in piece.boxes:
                index = MetadataIndex(piece.name, box.offsets)
                data = TensorWriteData(_chunk(box), TensorProperties(part.store.dtype), shape)
                self._items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._places[index] = part, box

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        """The writer is done with a tensor before it asks for the next, but keeps all to the end.

        So each is a view of memory that exists anyway or is reused. Through DLPack the view is a
        storage of its own, which the writer would otherwise copy.
        """
        part, box = self._places[index]
        with part.open("r") as flat:
            values = box.view(flat)
        if not (values.is_cpu and values.is_contiguous()):
            if len(self._scratch) < values.nbytes:
                self._scratch = self._scratch.new_empty(max(values.nbytes, 2 * len(self._scratch)))
            values = self._scratch[: values.nbytes].view(values.dtype).view(box.sizes).copy_(values)
        return torch.from_dlpack(values)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, metadata: dcp.Metadata, pieces: Iterable[Piece]) -> None:
        super().__init__()
        self._items: list[dcp.ReadItem] = []
        self._places: dict[MetadataIndex, tuple[Part, Box]] = {}
        self._open = ExitStack()
        for piece in pieces:
            name, boxes, part = piece.name, piece.boxes, piece.part
            stored = metadata.state_dict_metadata[name]
            assert isinstance(stored, dcp.TensorStorageMetadata)
            self._items += create_read_items_for_chunk_list(name, stored, list(map(_chunk, boxes)))
            self._places |= {MetadataIndex(name, box.offsets): (part, box) for box in boxes}

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(self._items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        part, box = self._places[index]
        return box.view(self._open.enter_context(part.open("rw")))

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: Tensor) -> None:
        self._open.close()


def _chunk(box: Box) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
