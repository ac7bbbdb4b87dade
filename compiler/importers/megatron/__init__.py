"""Megatron-LM's launch scripts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from shardwright.compiler.importers.megatron import tables
from shardwright.compiler.importers.megatron.command import find_command
from shardwright.compiler.importers.megatron.data import translate_checkpoints, translate_data
from shardwright.compiler.importers.megatron.experts import translate_experts
from shardwright.compiler.importers.megatron.layout import translate_layout
from shardwright.compiler.importers.megatron.model import translate_model
from shardwright.compiler.importers.megatron.monitor import translate_monitor
from shardwright.compiler.importers.megatron.optimizer import translate_optimizer
from shardwright.compiler.importers.megatron.step import translate_step
from shardwright.compiler.importers.translation import Translation


def translate_script(
    text: str, path: Path, variables: Mapping[str, str], arguments: Sequence[str]
) -> Translation:
    command = find_command(text, path, variables, arguments)
    source = command.source
    translate_model(source, command.program, path.parent)
    translate_layout(source, command.nodes, command.ranks_per_node)
    translate_optimizer(source, translate_step(source))
    translate_experts(source)
    translate_data(source, path.parent)
    translate_checkpoints(source)
    translate_monitor(source)
    source.finish(tables.NOT_NEEDED, tables.UNSUPPORTED, prefix="--")
    return source
