"""Builds the model that a config names, with no memory for its parameters."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from shardwright.compiler.config.limits import MEMBERS
from shardwright.compiler.config.schema import ModelConfig
from shardwright.compiler.models.inputs import calling
from shardwright.compiler.models.recorder import record_construction
from shardwright.compiler.models.saved import match_weights, untie_as_saved
from shardwright.compiler.models.source import Constructed
from shardwright.compiler.models.starting import compute_held_tensors, find_starting_values
from shardwright.compiler.models.tensors import (
    list_tensors,
    move_to_meta,
    register_tensor_attributes,
)
from shardwright.compiler.trace.experts import stacked_biases
from shardwright.ir.diagnostics import UserError

# In a program, and in its runs: the files that an export needs, and the list of them.
EXPORT_FOLDER = "model"
EXPORT_LIST = "export.json"
EXPORT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    """For people to read."""
    module: nn.Module
    """On the meta device, in training mode, with fp32 parameters."""
    forward: Callable[..., torch.Tensor]
    """From a task's inputs, such as token ids, to logits."""
    call: Callable[..., object] | None = None
    """The module's own forward, with whatever that takes and returns."""
    pretrained: bool
    """Whether its parameters start from a file."""
    tokenizer: str | None
    """The folder of its tokenizer."""
    max_positions: int | None
    decoder_start: int | None = None
    """The first token that its decoder is given, if it says."""
    buffer_values: dict[str, torch.Tensor]
    """The real values of its buffers, under each of their names."""
    entries: dict[str, dict[str, Any]]
    """For each parameter and buffer, under its first name: `aliases`, `persistent` and `init`.

    `vectors` marks a stack of biases, which is no matrix to the optimizer.
    """
    files: dict[str, bytes]
    """To be written into the program's folder."""
    unseeded: list[str]
    """Random parameters that were computed while compiling, and so ignore `train.seed`."""
    new_head: tuple[str, ...] = ()
    """Parameters that start fresh, though the others are pretrained."""
    warnings: tuple[str, ...] = ()


def load_model(config: ModelConfig, folder: Path, tokenizer: str | None = None) -> Model:
    """`folder` is where the user's own modules are imported from. `tokenizer` is the data's.

    It has no adapters yet, and nothing more frozen: `compiler.tuning` sees to those.
    """
    with _limiting_members():
        built = _construct(config, folder, tokenizer)
    module = built.module
    register_tensor_attributes(module)
    weights = config.weights or built.weights
    setting = "model.weights" if config.weights else "model.hf"
    if weights and built.is_untied:
        untie_as_saved(module, Path(weights), setting, built.rename)
    tensors = list_tensors(module)

    saved = None
    if weights:
        saved = match_weights(
            Path(weights), tensors, setting=setting, rename=built.rename, head=built.head
        )
    compute_held_tensors(module, tensors, built.tape)
    starting = find_starting_values(tensors, built.tape, saved)
    move_to_meta(module, tensors)
    module.train()

    biases = stacked_biases(module)
    forward = built.forward if config.hf else calling(built.forward, module, config.task)
    return Model(
        name=built.name,
        module=module,
        forward=lambda *inputs: _logits(forward(*inputs)),
        call=forward,
        pretrained=saved is not None,
        tokenizer=str(built.tokenizer) if built.tokenizer else None,
        max_positions=built.max_positions,
        decoder_start=built.decoder_start,
        warnings=built.warnings,
        buffer_values={
            name: starting.buffer_values[named.name]
            for named in tensors
            if named.is_buffer
            for name in named.names
        },
        entries={
            named.name: {
                "aliases": named.aliases,
                "persistent": named.persistent,
                "init": starting.inits[named.name],
                **({"vectors": True} if named.name in biases else {}),
            }
            for named in tensors
        },
        files=starting.files() | _export_files(built),
        unseeded=starting.unseeded,
        new_head=tuple(sorted(built.head - saved.keys.keys())) if saved else (),
    )


@contextmanager
def _limiting_members() -> Iterator[None]:
    """Stops a constructor that a mistaken size would keep busy until memory ran out."""
    members = itertools.count(1)

    def count(*_: object) -> None:
        if next(members) > MEMBERS.most:
            raise MEMBERS.error("the model", key="model", help="check its number of layers")

    with (
        register_module_module_registration_hook(count),
        register_module_parameter_registration_hook(count),
    ):
        yield


def _construct(config: ModelConfig, folder: Path, tokenizer: str | None) -> Constructed:
    # Each kind is imported only when asked for: transformers alone takes seconds.
    if config.hf is not None:
        from shardwright.compiler.models.huggingface import construct_huggingface

        return construct_huggingface(config, tokenizer)
    if config.module is not None:
        from shardwright.compiler.models.user_module import construct_user_module

        return construct_user_module(config.module, folder)
    if config.spec is not None:
        from shardwright.compiler.dsl import build_model

        with record_construction() as tape:
            module = build_model(config.spec, config.args)
        return Constructed(name=Path(config.spec).stem, module=module, tape=tape, forward=module)
    raise UserError(
        "the config names no model", key="model", help="set model.hf, model.spec or model.module"
    )


def _export_files(built: Constructed) -> dict[str, bytes]:
    listing = {"version": EXPORT_VERSION, "files": sorted(built.export_files)}
    files = built.export_files | {EXPORT_LIST: json.dumps(listing, indent=2).encode() + b"\n"}
    return {f"{EXPORT_FOLDER}/{name}": content for name, content in files.items()}


def _logits(output: object) -> torch.Tensor:
    if isinstance(output, Mapping):
        logits = output.get("logits")
    elif hasattr(output, "logits"):
        logits = output.logits
    elif isinstance(output, tuple | list) and output:
        logits = output[0]
    else:
        logits = output
    if not isinstance(logits, torch.Tensor):
        raise UserError(
            f"there are no logits in the `{type(output).__name__}` that the model returns",
            key="model",
            help="return the logits, a tuple that starts with them, "
            "or an object or a dict with `logits`",
        )
    return logits
