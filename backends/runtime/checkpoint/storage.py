"""torch.distributed.checkpoint's index of a folder, and reading boxes through it."""

import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import (
    create_read_items_for_chunk_list,
)

from ..boxes import Box
from ..stores import Part, Piece
from .checksums import Checksums, DamagedFile, Span, write_checksums, write_summed
from .chunks import Chunk, write_chunks
from .reader import INDEX

_INDEX_VERSION = "1.0.0"


def write_pieces(folder: Path, pieces: Iterable[Piece], *, alone: bool) -> None:
    """Tensors alone, with no record and no run around them. Unless `alone`, all ranks call it."""
    rank = 0 if alone else dist.get_rank()
    by_rank = [write_chunks(folder, rank, pieces)] * (1 if alone else dist.get_world_size())
    if not alone:
        dist.all_gather_object(by_rank, by_rank[0])
    if rank == 0:
        write_checksums(folder, write_index(folder, (c for chunks in by_rank for c in chunks)))
    if not alone:
        dist.barrier()


def write_index(folder: Path, chunks: Iterable[Chunk]) -> dict[Span, int]:
    """Returns its checksum and the chunks'. Of a box that several ranks wrote, the first counts."""
    tensors: dict[str, Any] = {}
    places, checksums = {}, {}
    for chunk in chunks:
        if chunk.name not in tensors:
            properties = TensorProperties(getattr(torch, chunk.dtype))
            tensors[chunk.name] = dcp.TensorStorageMetadata(properties, torch.Size(chunk.shape), [])
        if (index := MetadataIndex(chunk.name, chunk.offsets)) not in places:
            tensors[chunk.name].chunks.append(_chunk(chunk))
            places[index], checksums[chunk.span] = _StorageInfo(*chunk.span), chunk.checksum
    metadata = dcp.Metadata(tensors, storage_data=places, version=_INDEX_VERSION)
    return checksums | write_summed(folder / INDEX, pickle.dumps(metadata))


def stored_spans(metadata: dcp.Metadata) -> dict[str, list[Span]]:
    """Where each tensor's boxes lie."""
    spans = defaultdict(list)
    for index, place in metadata.storage_data.items():
        spans[index.fqn].append(Span(place.relative_path, place.offset, place.length))
    return dict(spans)


def stored_chunks(metadata: dcp.Metadata, checksums: Checksums) -> Iterator[Chunk]:
    """What `write_index` was given."""
    for name, stored in metadata.state_dict_metadata.items():
        assert isinstance(stored, dcp.TensorStorageMetadata)
        tensor = name, tuple(stored.size), str(stored.properties.dtype).removeprefix("torch.")
        for box in stored.chunks:
            place = metadata.storage_data[MetadataIndex(name, box.offsets)]
            span = Span(place.relative_path, place.offset, place.length)
            yield Chunk(*tensor, tuple(box.offsets), tuple(box.sizes), *span, checksums[span])


def read_pieces(folder: Path, metadata: dcp.Metadata, pieces: Iterable[Piece]) -> None:
    """Fill the pieces from whichever stored boxes overlap theirs. Needs no other rank."""
    planner = _LoadPlanner(metadata, pieces)
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    reader.read_data(planner.create_local_plan(), planner).wait()


def read_index(folder: Path) -> dcp.Metadata:
    """It runs no code from the file."""
    with (folder / INDEX).open("rb") as file:
        metadata: dcp.Metadata = _MetadataUnpickler(file).load()
    for name, stored in metadata.state_dict_metadata.items():
        if not isinstance(stored, dcp.TensorStorageMetadata):
            raise pickle.UnpicklingError(f"`{name}` is not a tensor")
        if sum(math.prod(chunk.sizes) for chunk in stored.chunks) != math.prod(stored.size):
            raise ValueError(f"parts of `{name}` are missing")
    return metadata


def read_metadata(folder: Path) -> dcp.Metadata:
    """The index of a folder, checked against the sizes of its files."""
    metadata = read_index(folder)
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    for place in metadata.storage_data.values():
        if sizes.get(name := place.relative_path, 0) < place.offset + place.length:
            raise DamagedFile(f"`{name}` is missing or cut short", name)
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


def _chunk(box: Box | Chunk) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
