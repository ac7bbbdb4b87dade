"""The rules of a Program. The cost is linear in its instructions, whatever dp and tp are."""

from shardwright.ir.diagnostics import VerificationError
from shardwright.ir.program import Program
from shardwright.ir.verify.graph import verify_graph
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
    if program.evaluation:
        try:
            _verify_evaluation(program, program.evaluation)
        except VerificationError as error:
            raise VerificationError(f"in the evaluation: {error}") from error


def _verify_evaluation(training: Program, evaluation: Program) -> None:
    """It runs on the ranks, buckets and batches of training, so those must be the same."""
    if evaluation.graph.trains:
        raise VerificationError("it has phases besides the forward")
    verify_graph(evaluation.graph)
    verify_program(evaluation)
    ours, theirs = _footing(evaluation), _footing(training)
    for part in ours:
        if ours[part] != theirs[part]:
            raise VerificationError(f"it differs from training in its {part}")


def _footing(program: Program) -> dict[str, object]:
    return {
        "mesh": program.graph.mesh,
        "parameters": program.graph.parameters,
        "micro-batches": program.micro_batches,
        "chunks": [stage.chunks for stage in program.stages],
        "buckets": [stage.buckets for stage in program.stages],
    }
