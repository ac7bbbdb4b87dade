"""Pipeline schedules. Each says only in what order every stage runs its work."""

from collections.abc import Callable

from shardwright.ir.program import Run

Order = list[list[Run]]
"""For each stage, its runs. Chunks are numbered along the model, over all stages."""


def one_f_one_b(stages: int, chunks: int, micro_batches: int) -> Order:
    """Forwards until the first gradient can be back, then one forward for each backward."""
    return [
        _alternate(
            [Run("forward", stage, batch) for batch in range(micro_batches)],
            [Run("backward", stage, batch) for batch in range(micro_batches)],
            warm_up=stages - stage - 1,
        )
        for stage in range(stages)
    ]


def _alternate(forwards: list[Run], backwards: list[Run], warm_up: int) -> list[Run]:
    steady = list(zip(forwards[warm_up:], backwards, strict=False))
    return [
        *forwards[:warm_up],
        *(run for pair in steady for run in pair),
        *backwards[len(steady) :],
    ]


SCHEDULES: dict[str, Callable[[int, int, int], Order]] = {"1f1b": one_f_one_b}
"""Each takes the number of stages, of chunks on a stage, and of micro-batches."""
