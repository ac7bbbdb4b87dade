"""The verifier, which runs after every pass."""

from shardwright.ir.graph import Graph
from shardwright.ir.program import Program
from shardwright.ir.verify.graph import verify_graph
from shardwright.ir.verify.program import verify_program


def verify(ir: Graph | Program) -> None:
    """Raise `VerificationError` unless the IR is well formed."""
    if isinstance(ir, Program):
        verify_graph(ir.graph)
        verify_program(ir)
    else:
        verify_graph(ir)
