"""Each rank's measurements of a step, and the job's figures that they add up to."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from ..data import Batch
from ..launch import Options
from ..mesh import Mesh
from ..state import State
from .plan import Plan
from .profile import Profiler
from .waits import Waits

PLAN_MARGIN = 1.1
"""How far a GPU's peak may exceed the plan without a warning."""
WORKSPACE_BYTES = 2**27
"""And by this much more, for the workspaces that cuBLAS takes from torch's allocator."""


class Reading(NamedTuple):
    """One rank's. Each field is a number, so that ranks can exchange them in one message."""

    seconds: float
    data_seconds: float
    wait_seconds: float
    peak_bytes: float
    planned_bytes: float
    """0 if there is no plan for this kind of device."""


class StepMeter:
    def __init__(self, mesh: Mesh, state: State, options: Options) -> None:
        self._mesh, self._loader = mesh, state.loader
        self._plan = Plan(mesh, options.program, state.settings)
        self._profiler = Profiler(mesh, state.model, state.settings["monitor"], options.run_dir)
        self._waits = Waits(mesh.device)
        self._trace = ExitStack()
        self._started = self._data_seconds = 0.0
        self._has_warned = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._waits.installed(), self._trace:
            yield

    def begin(self, step: int) -> Batch:
        """Start the clocks, and read the step's batch."""
        if step in self._profiler.steps:
            self._trace.enter_context(self._profiler.tracing(step))
        self._started = time.perf_counter()
        self._waits.start()
        batch = self._loader.batch(step)
        self._data_seconds = time.perf_counter() - self._started
        return batch

    def end(self) -> Reading:
        """The device must have finished the step."""
        seconds = time.perf_counter() - self._started
        waited = self._waits.stop()
        self._trace.close()
        plan = self._plan
        return Reading(
            seconds, self._data_seconds, waited, plan.peak_bytes(), plan.planned_bytes or 0
        )

    def figures(self, readings: np.ndarray, tokens: float) -> dict[str, float]:
        """The step's metrics, from a row for each rank."""
        seconds, data, waits, peaks, plans = readings.T
        mesh, plan, step_seconds = self._mesh, self._plan, float(seconds[0])
        figures = {
            "step_seconds": step_seconds,
            "tokens_per_second": tokens / step_seconds,
            "data_seconds": float(data.max()),
            "wait_seconds": float(waits.mean()),
        }
        if mesh.size > 1:
            busy = seconds - waits
            figures |= {"slowest_rank": int(busy.argmax()), "slowest_seconds": float(busy.max())}
        if plan.step_flops:
            figures["tflops"] = plan.step_flops / step_seconds / mesh.size / 1e12
            if plan.peak_tflops:
                figures["mfu"] = figures["tflops"] / plan.peak_tflops
        fullest = int(peaks.argmax())
        figures["peak_bytes"] = int(peaks[fullest])
        if plans[fullest]:
            figures["planned_bytes"] = int(plans[fullest])
        return figures

    def memory_warning(self, readings: np.ndarray) -> str | None:
        """Once, for a GPU. A CPU's peak also counts libraries, mapped files and freed memory."""
        *_, peaks, plans = readings.T
        if self._has_warned or self._mesh.device.type != "cuda" or not plans.all():
            return None
        rank = int((peaks / plans).argmax())
        if peaks[rank] <= PLAN_MARGIN * plans[rank] + WORKSPACE_BYTES:
            return None
        self._has_warned = True
        return (
            f"warning: rank {rank} has used {peaks[rank] / 1e9:.2f} GB of its GPU, "
            f"against a plan of {plans[rank] / 1e9:.2f} GB"
        )
