"""The verifier, which runs after every pass."""

from shardwright.ir.graph import Graph
from shardwright.ir.program import Program
from shardwright.ir.verify.dispatch import verify_dispatch
from shardwright.ir.verify.graph import verify_graph
from shardwright.ir.verify.program import verify_program


def verify(ir: Graph | Program, *, verified: Graph | Program | None = None) -> None:
    """Raise `VerificationError` unless the IR is well formed.

    A graph that it shares with the IR `verified` is not checked again.
    """
    if verified is None or _graph(ir) is not _graph(verified):
        verify_graph(_graph(ir))
        verify_dispatch(_graph(ir))
    if isinstance(ir, Program):
        verify_program(ir)


def _graph(ir: Graph | Program) -> Graph:
    return ir.graph if isinstance(ir, Program) else ir
