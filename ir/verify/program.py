"""The rules of a Program. The cost is linear in its instructions, whatever dp and tp are."""

from shardwright.ir.program import Program
from shardwright.ir.verify.program_buckets import verify_buckets
from shardwright.ir.verify.program_dataflow import verify_dataflow
from shardwright.ir.verify.program_flat import flatten
from shardwright.ir.verify.program_rendezvous import verify_rendezvous
from shardwright.ir.verify.program_saved import verify_saved


def verify_program(program: Program) -> None:
    """Raise VerificationError unless a step does all its work, on valid data, and cannot hang.

    The program's graph is taken to be sound.
    """
    stages = flatten(program)
    verify_dataflow(program, stages)
    verify_buckets(program.graph, stages)
    verify_saved(program.graph, stages)
    verify_rendezvous(stages)
