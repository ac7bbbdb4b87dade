"""The pictures of a program's folder, as the text of their files."""

import json

from shardwright.backends.pictures import graph_dot, perfetto_trace
from shardwright.compiler.inspect.folder import ProgramFolder
from shardwright.compiler.inspect.names import abbreviate
from shardwright.compiler.inspect.schedule import timeline_of
from shardwright.compiler.inspect.selection import Selection, excerpt
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Phase


def dot(folder: ProgramFolder, after: str, phase: Phase, selection: Selection) -> str:
    graph = excerpt(folder.ir_after(after), selection, folder.program)
    present = {p: None for b in graph.blocks.values() for p, r in b.phases.items() if r.ops}
    if phase not in present:
        raise UserError(
            f"there is no {phase} to draw here after the `{after}` pass",
            help=f"with --phase, choose from {', '.join(present)}" if present else None,
        )
    captions = {
        name: abbreviate([call.name for call in graph.calls if call.block == name])
        for name in graph.blocks
    }
    return graph_dot(graph, phase, captions)


def trace(folder: ProgramFolder, selection: Selection) -> tuple[str, str]:
    """The JSON, and what its times are."""
    timeline = timeline_of(folder)
    events = perfetto_trace(timeline, selection.stages(folder.program))
    return json.dumps(events, separators=(",", ":")) + "\n", timeline.basis
