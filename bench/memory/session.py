"""Compiles a workload, runs it, and sets each stage's resident memory beside its plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bench.measure import Measurement, measure
from bench.prepare import compile_ours, launch_of, write_model, write_tokens
from bench.table import Workload
from shardwright.compiler.driver import CompiledProgram

SIZES = (
    *("hidden", "layers", "feed_forward", "vocabulary", "head_size"),
    *("sequence", "micro_batch", "global_batch"),
)
TOLERANCE = 0.15
"""How far resident memory may be from the plan."""
EMPTY: Mapping[str, Any] = {
    "hidden": 16,
    "head_size": 4,
    "layers": 4,
    "feed_forward": 16,
    "vocabulary": 256,
    "sequence": 8,
}
"""The model of an empty program, whose state is under 1 MB."""


@dataclass(frozen=True)
class Residency:
    """The bytes of one stage's larger rank."""

    planned: int
    peak: int
    empty: int
    """The same rank's peak in the empty program: Python, torch, and the kernels' code."""

    @property
    def measured(self) -> int:
        return self.peak - self.empty

    @property
    def ratio(self) -> float:
        return self.measured / self.planned

    @property
    def as_planned(self) -> bool:
        return abs(self.ratio - 1) <= TOLERANCE


@dataclass(frozen=True)
class Session:
    """The flags that all parts take."""

    folder: Path
    sizes: Mapping[str, Any]
    overrides: Sequence[str]
    limit: float

    def resize(self, workload: Workload) -> Workload:
        return replace(workload, **self.sizes)

    def compile(
        self, workload: Workload, steps: int, overrides: Sequence[str], *, fresh: bool = True
    ) -> CompiledProgram:
        """The result replaces the program that was compiled before it."""
        if not fresh:
            write_model(self.folder, workload)
        write_tokens(self.folder, workload, steps)
        overrides = [*overrides, *self.overrides]
        return compile_ours(self.folder, workload, steps, overrides, fresh=fresh)

    def residency(
        self, workload: Workload, steps: int, overrides: Sequence[str], *, fresh: bool = True
    ) -> list[Residency]:
        """Run the workload, and the empty program with the same settings."""
        runs = []
        for model in (replace(workload, **EMPTY), workload):
            compiled = self.compile(model, steps, overrides, fresh=fresh)
            runs.append(measure(launch_of(compiled), self.folder, self.limit))
        planned = [stage["resident_bytes"] for stage in compiled.manifest["stages"]]
        empty, full = runs
        return by_stage(dict(compiled.lowered.program.graph.mesh.axes), planned, full, empty)


def by_stage(
    mesh: Mapping[str, int], planned: Sequence[int], full: Measurement, empty: Measurement
) -> list[Residency]:
    stages: list[list[Residency]] = [[] for _ in planned]
    for place, peak, floor in zip(
        np.ndindex(*mesh.values()), full.rank_peaks, empty.rank_peaks, strict=True
    ):
        stage = dict(zip(mesh, place, strict=True)).get("pp", 0)
        stages[stage].append(Residency(planned[stage], peak, floor))
    return [max(ranks, key=lambda rank: rank.measured) for ranks in stages]
