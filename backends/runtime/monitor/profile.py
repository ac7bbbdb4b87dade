"""torch.profiler traces of chosen steps, with a label on each call of a block."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from ..errors import UsageError, counted
from ..mesh import Mesh
from ..model import Model
from ..optimizer import Optimizer
from .labels import call_name
from .wrapping import wrapped


class Profiler:
    def __init__(self, mesh: Mesh, model: Model, options: Mapping[str, Any], run: Path) -> None:
        self._mesh, self._model, self._folder = mesh, model, run / "profiles"
        ranks = options["profile_ranks"]
        if max(ranks, default=0) >= mesh.size:
            raise UsageError(
                f"there is no rank {max(ranks)} in a job of {counted(mesh.size, 'rank')}",
                at="monitor.profile_ranks",
                help="ranks count from 0",
            )
        leads_a_stage = not any(mesh[axis].index for axis in mesh if axis != "pp")
        is_chosen = mesh.rank in ranks if ranks else leads_a_stage
        self.steps = frozenset(options["profile_steps"] if is_chosen else ())
        """Those that this rank is to trace."""

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        activities = [ProfilerActivity.CPU]
        if self._mesh.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        with profile(activities=activities, record_shapes=False) as trace, self._labels():
            yield
        path = self._folder / f"step-{step}.rank-{self._mesh.rank}.pt.trace.json"
        try:
            self._folder.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(path))
            print(f"Wrote the trace {path} ({path.stat().st_size:,} bytes)", flush=True)
        except (OSError, RuntimeError) as error:
            print(f"warning: cannot write {path}: {error}", file=sys.stderr, flush=True)

    @contextmanager
    def _labels(self) -> Iterator[None]:
        blocks = sys.modules.get("blocks")
        with ExitStack() as stack:
            stack.enter_context(wrapped(Optimizer, "step", partial(self._label, "optimizer.step")))
            for name, function in inspect.getmembers(blocks, inspect.isfunction):
                if function.__module__ == "blocks":
                    stack.enter_context(wrapped(blocks, name, partial(self._label, name)))
            yield

    def _label(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = call_name(self._model, args)
        with record_function(f"{name} ({call})" if call else name):
            return function(*args, **kwargs)
