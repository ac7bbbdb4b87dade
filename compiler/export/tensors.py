"""Tensors as safetensors: one file, or shards with an index."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from shardwright.compiler.export.destination import to_json
from shardwright.compiler.export.merging import AdaptedWeights
from shardwright.ir.diagnostics import UserError


def write_weights(
    weights: AdaptedWeights, folder: Path, dtype: torch.dtype, shard_bytes: int
) -> None:
    sizes = {
        name: stored.size.numel() * _exported_dtype(stored.properties.dtype, dtype).itemsize
        for name, stored in weights.stored().items()
    }
    shards = _divide(sizes, shard_bytes)
    files = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    if len(shards) == 1:
        files = ["model.safetensors"]
    else:
        where = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        (folder / "model.safetensors.index.json").write_bytes(to_json(index))
    for file, names in zip(files, shards, strict=True):
        write_file(((name, weights.read(name)) for name in names), folder / file, dtype)


def write_file(tensors: Iterable[tuple[str, torch.Tensor]], file: Path, dtype: torch.dtype) -> None:
    converted = {name: _convert(name, tensor, dtype) for name, tensor in tensors}
    save_file(converted, file, metadata={"format": "pt"})
    # safetensors makes a file that only its owner can read.
    file.chmod(file.parent.stat().st_mode & 0o666)


def _divide(sizes: dict[str, int], shard_bytes: int) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if shards[-1] and filled + size > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


def _exported_dtype(stored: torch.dtype, chosen: torch.dtype) -> torch.dtype:
    return chosen if stored.is_floating_point else stored


def _convert(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    converted = tensor.to(_exported_dtype(tensor.dtype, dtype)).contiguous()
    if dtype == torch.float16 and (converted.isinf() & tensor.isfinite()).any():
        raise UserError(f"`{name}` has values too large for fp16", help="export as bf16 or fp32")
    return converted
