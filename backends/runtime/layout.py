"""layout.json: the mesh, how each parameter is split, and which stage holds it."""

import json
from pathlib import Path
from typing import Any

from .errors import UsageError

VERSION = 1

Layout = dict[str, Any]
Entry = dict[str, Any]
"""One of the layout's `parameters`: a parameter or a buffer of the unsharded model."""


def read_layout(program: Path) -> Layout:
    path = program / "layout.json"
    layout: Layout = json.loads(path.read_text(encoding="utf-8"))
    if layout.get("version") != VERSION:
        raise UsageError(
            f"the layout has format {layout.get('version')}, but this program reads {VERSION}",
            at=str(path),
            help="compile the program again",
        )
    return layout


def is_saved(entry: Entry) -> bool:
    """Whether the tensor is part of the model's state dict, and so of a checkpoint."""
    return entry["role"] != "buffer" or entry["persistent"]
