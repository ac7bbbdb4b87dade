"""The check that ranks which should hold the same weights still do.

Replicas are never synchronised: they stay equal because they apply equal updates. Each rank
projects its copy on one random direction. The projections differ by about the distance between
the copies, so two numbers for each part cross the network, and no weights.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import Problem
from ..flat import Share
from ..mesh import Mesh
from ..model import Model

CHUNK = 2**18


class DriftCheck:
    """A `Probe` of the run."""

    def __init__(self, mesh: Mesh, model: Model, options: Mapping[str, Any]) -> None:
        self._mesh, self._model, self._options = mesh, model, options

    def __call__(self, step: int) -> dict[str, float]:
        mesh, options = self._mesh, self._options
        if mesh.size == 1 or not options["drift_every"] or step % options["drift_every"]:
            return {}
        drift, where = self._measure()
        drifts = mesh.gather([drift])[:, 0]
        with mesh.together():
            if mesh.rank == drifts.argmax() and drift > options["drift_tolerance"]:
                message = f"after step {step}, {where} differ by about {drift:.2g} of their norm"
                if options["on_drift"] == "stop":
                    raise Problem(
                        message,
                        note="nothing was saved; resuming gives all replicas the same weights",
                        help="if it happens again on the same rank, suspect its device",
                    )
                print(f"warning: {message}", file=sys.stderr, flush=True)
        return {"drift": float(drifts.max())}

    def _measure(self) -> tuple[float, str]:
        """The largest relative distance from a replica of any part of this rank's, and where."""
        mesh = self._mesh
        direction = torch.randn(CHUNK, generator=torch.Generator().manual_seed(0))
        direction = direction.to(mesh.device, torch.float64)
        # Stages order a tied bucket differently among their others.
        shares = sorted(self._model.shares, key=lambda s: (s.name, s.weights.span.start))
        sketches: dict[Share, Tensor] = {}
        worst = 0.0, ""
        for axis, name in mesh.lines().items():
            if not (copied := [share for share in shares if axis in share.replicas]):
                continue
            sketches |= {s: _sketch(s, direction) for s in copied if s not in sketches}
            projections, norms = torch.stack([sketches[share] for share in copied]).T
            extremes = torch.stack([projections, -projections, norms])
            dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=axis.group)
            drifts = ((extremes[0] + extremes[1]) / extremes[2].clamp(min=1e-30)).cpu()
            if (drift := float(drifts.max())) > worst[0]:
                ranks = dist.get_process_group_ranks(axis.group)
                parameter = copied[int(drifts.argmax())].name
                worst = drift, f"the copies of `{parameter}` along {name} (ranks {ranks})"
        return worst


def _sketch(share: Share, direction: Tensor) -> Tensor:
    """The projection and the norm. What is not finite counts as large, so that it compares."""
    totals = direction.new_zeros(2)
    with share.weights.open("r") as weights:
        for chunk in weights.split(CHUNK):
            values = chunk.to(direction).nan_to_num(1e30, 1e30, -1e30)
            totals += torch.stack([values @ direction[: len(values)], values @ values])
    return torch.stack([totals[0], totals[1].sqrt()])
