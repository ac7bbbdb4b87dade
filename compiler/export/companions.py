"""The files beside the weights: the config, tokenizer and so on, which a run keeps a copy of."""

import json
from pathlib import Path
from typing import Any

import torch

from shardwright.compiler.export.destination import to_json
from shardwright.compiler.models.load import EXPORT_FOLDER, EXPORT_LIST, EXPORT_VERSION
from shardwright.ir.diagnostics import UserError


def read_companions(folder: Path, dtype: torch.dtype, unties: bool) -> dict[str, bytes]:
    try:
        listing = json.loads((folder / EXPORT_LIST).read_bytes())
        if listing["version"] > EXPORT_VERSION:
            raise UserError(f"a newer Shardwright wrote {folder}", help="upgrade Shardwright")
        files = {name: (folder / name).read_bytes() for name in listing["files"]}
        if "config.json" in files:
            config = _with_dtype(json.loads(files["config.json"]), dtype)
            files["config.json"] = to_json(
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
