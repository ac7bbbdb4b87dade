"""Turns a run's checkpoint into safetensors, with what `from_pretrained` needs beside them."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from shardwright.backends.runtime.checkpoint import CheckpointReader
from shardwright.backends.runtime.checkpoint.folders import (
    list_checkpoints,
    open_checkpoint,
    run_folder,
)
from shardwright.backends.runtime.errors import UsageError
from shardwright.compiler.export_adapters import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    AdaptedWeights,
    peft_config,
    peft_tensors,
    require_adapters,
)
from shardwright.compiler.models.load import EXPORT_FOLDER, EXPORT_LIST, EXPORT_VERSION
from shardwright.ir.diagnostics import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHARD_BYTES = 4 * 2**30

# The hash of each file of an export, by which a later one knows that it may replace them.
_RECORD = ".shardwright-export.json"


def export(
    run: str | Path,
    dest: str | Path,
    step: int | None = None,
    dtype: str = "fp32",
    *,
    only: Literal["adapter", "base"] | None = None,
) -> None:
    """Writes the weights of `step`, or of the newest checkpoint, into the folder `dest`.

    `run` is a run's folder, one of its checkpoints, or a program's folder with the run in its
    default place. Adapters are merged into the weights, unless `only` one of the two is wanted.
    """
    if dtype not in DTYPES:
        raise UserError(f"cannot export as `{dtype}`", help=f"choose from {', '.join(DTYPES)}")
    run, dest = run_folder(Path(run)), Path(dest).resolve()
    steps = {path: n for n, path in list_checkpoints(run.parent.parent).items()}
    if step is None and run in steps:
        run, step = run.parent.parent, steps[run]
    try:
        reader = open_checkpoint(run, step)
        if only:
            require_adapters(reader, f"--{only}")
        weights = AdaptedWeights(reader, merging=only is None)
        companions = _read_companions(run / EXPORT_FOLDER, DTYPES[dtype], weights.unties)
        if only == "adapter":
            companions.pop("config.json", None)  # With one, the folder would pass for a model.
            companions[PEFT_CONFIG] = _json(peft_config(reader))
        with _staged(dest) as folder:
            for name, content in companions.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            if only == "adapter":
                _write_file(peft_tensors(reader).items(), folder / PEFT_WEIGHTS, DTYPES[dtype])
            else:
                _write_weights(reader, weights, folder, DTYPES[dtype])
    except UsageError as error:
        raise UserError(error.message, key=error.at, note=error.note, help=error.help) from error
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot export to {dest}", note=str(error)) from error


def _read_companions(folder: Path, dtype: torch.dtype, unties: bool) -> dict[str, bytes]:
    """The config, tokenizer and so on, which a run keeps a copy of."""
    try:
        listing = json.loads((folder / EXPORT_LIST).read_bytes())
        if listing["version"] > EXPORT_VERSION:
            raise UserError(f"a newer Shardwright wrote {folder}", help="upgrade Shardwright")
        files = {name: (folder / name).read_bytes() for name in listing["files"]}
        if "config.json" in files:
            config = _with_dtype(json.loads(files["config.json"]), dtype)
            files["config.json"] = _json(
                config | ({"tie_word_embeddings": False} if unties else {})
            )
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"the description of the model in {folder} is missing or damaged",
            note=str(error),
            help=f"copy `{EXPORT_FOLDER}/` there from the program's folder",
        ) from error
    return files


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Sets the dtype of a transformers config, and of the configs nested in it."""
    nested = {
        key: _with_dtype(value, dtype)
        for key, value in config.items()
        if isinstance(value, dict) and "dtype" in value
    }
    return config | nested | {"dtype": str(dtype).removeprefix("torch.")}


def _write_weights(
    reader: CheckpointReader, weights: AdaptedWeights, folder: Path, dtype: torch.dtype
) -> None:
    tensors = {name: reader.weights[source] for name, source in weights.sources.items()}
    sizes = {
        name: stored.size.numel() * _exported_dtype(stored.properties.dtype, dtype).itemsize
        for name, stored in tensors.items()
    }
    shards = _divide(sizes)
    files = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    if len(shards) == 1:
        files = ["model.safetensors"]
    else:
        where = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        (folder / "model.safetensors.index.json").write_bytes(_json(index))
    for file, names in zip(files, shards, strict=True):
        _write_file(((name, weights.read(name)) for name in names), folder / file, dtype)


def _write_file(
    tensors: Iterable[tuple[str, torch.Tensor]], file: Path, dtype: torch.dtype
) -> None:
    converted = {name: _convert(name, tensor, dtype) for name, tensor in tensors}
    save_file(converted, file, metadata={"format": "pt"})
    # safetensors makes a file that only its owner can read.
    file.chmod(file.parent.stat().st_mode & 0o666)


def _divide(sizes: dict[str, int]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if shards[-1] and filled + size > SHARD_BYTES:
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


@contextmanager
def _staged(dest: Path) -> Iterator[Path]:
    """A new folder that takes the place of `dest` once it is complete."""
    _check_replaceable(dest)
    dest.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{dest.name}-", dir=dest.parent) as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        yield new
        hashes = {name: _hash(new / name) for name in _files(new)}
        (new / _RECORD).write_bytes(_json({"version": EXPORT_VERSION, "sha256": hashes}))
        _check_replaceable(dest)  # Again, since writing can take minutes.
        try:
            if dest.exists():
                dest.rename(old)
            new.rename(dest)
        finally:
            if old.exists() and not dest.exists():
                old.rename(dest)


def _check_replaceable(dest: Path) -> None:
    fix = "choose a new or empty folder"
    if not dest.exists():
        return
    if not dest.is_dir():
        raise UserError(f"{dest} is not a folder", help=fix)
    if dest == Path.cwd() or os.path.ismount(dest):
        raise UserError(
            f"an export replaces its folder, and {dest} is in use",
            help=f"name a folder inside it, such as {dest / 'export'}",
        )
    try:
        ours = dict(json.loads((dest / _RECORD).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        ours = {}
    for name in _files(dest):
        if name != _RECORD and (name not in ours or _hash(dest / name) != ours[name]):
            raise UserError(
                f"{dest} holds `{name}`, which an export did not write or which was changed since",
                help=fix,
            )


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
