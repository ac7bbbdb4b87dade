"""Turns a run's checkpoint into safetensors, with what `from_pretrained` needs beside them."""

from pathlib import Path
from typing import Literal

from safetensors import SafetensorError

from shardwright.backends.runtime.adapters import adapters_in
from shardwright.backends.runtime.checkpoint import CheckpointReader
from shardwright.backends.runtime.checkpoint.folders import (
    list_checkpoints,
    open_checkpoint,
    run_folder,
)
from shardwright.backends.runtime.errors import UsageError
from shardwright.compiler.export.companions import read_companions
from shardwright.compiler.export.destination import staged, to_json
from shardwright.compiler.export.merging import AdaptedWeights
from shardwright.compiler.export.peft_folder import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    peft_config,
    peft_tensors,
)
from shardwright.compiler.export.tensors import write_file, write_weights
from shardwright.compiler.models.load import EXPORT_FOLDER
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import DTYPES

SHARD_BYTES = 4 * 2**30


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
            _require_adapters(reader, f"--{only}")
        weights = AdaptedWeights(reader, merging=only is None)
        companions = read_companions(run / EXPORT_FOLDER, DTYPES[dtype], weights.unties)
        if only == "adapter":
            companions.pop("config.json", None)  # With one, the folder would pass for a model.
            companions[PEFT_CONFIG] = to_json(peft_config(reader))
        with staged(dest) as folder:
            for name, content in companions.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            if only == "adapter":
                write_file(peft_tensors(reader).items(), folder / PEFT_WEIGHTS, DTYPES[dtype])
            else:
                write_weights(weights, folder, DTYPES[dtype], SHARD_BYTES)
    except UsageError as error:
        raise UserError(error.message, key=error.at, note=error.note, help=error.help) from error
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot export to {dest}", note=str(error)) from error


def _require_adapters(reader: CheckpointReader, flag: str) -> None:
    if not adapters_in(reader.record["weights"]):
        raise UserError(
            f"checkpoint {reader.path.name} has no adapters",
            note="it was trained without `model.lora`",
            help=f"leave out {flag} to export the whole model",
        )
