"""`debug.detect_nan`: finding the first operator whose result is not finite.

A rank that stopped on its own would leave the others waiting. So each check only notes its place
in the order of the plain model's operators, and all ranks agree on the earliest before the update.
"""

import math
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .data import MicroBatch
from .errors import Problem
from .mesh import Mesh
from .model import Model
from .optimizer import Optimizer
from .syncs import sync

_NONE = torch.iinfo(torch.int64).max


class NanDetector:
    def __init__(self, mesh: Mesh, model: Model, optimizer: Optimizer) -> None:
        self._mesh, self._optimizer = mesh, optimizer
        self._calls, self._sites = model.layout["nans"]["calls"], model.layout["nans"]["sites"]
        self._radices = 2 * len(self._calls), max(map(len, self._sites.values())), mesh.size
        """A place has these digits after the micro-batch: the call's turn, the site, the rank."""
        self._first = torch.full((2,), _NONE, device=mesh.device)
        """The earliest fault in a forward, and in a later phase."""

    def call(self, index: int, batch: MicroBatch) -> Callable[..., None]:
        """The `check` that a function of blocks.py is given."""
        return partial(self._check, index, batch.index)

    def _check(
        self, call: int, micro_batch: int, x: Tensor, site: int, *, masked: bool = False
    ) -> None:
        is_late = self._sites[self._calls[call]["block"]][site]["phase"] != "forward"
        turn = 2 * len(self._calls) - 1 - call if is_late else call
        place = micro_batch
        for digit, radix in zip((turn, site, self._mesh.rank), self._radices, strict=True):
            place = place * radix + digit
        # Both extremes are NaN if any element is, and they need no temporary of x's size.
        if not x.numel():  # as the rows of a rank whose experts got no tokens
            return
        is_sound = ~x.amax().isnan() if masked else x.amax().isfinite() & x.amin().isfinite()
        self._first[int(is_late)].clamp_(max=torch.where(is_sound, _NONE, place))

    def stop_at_first(self) -> None:
        """All ranks go on, or all stop with the weights as they were before the step."""
        if self._mesh.size > 1:
            dist.all_reduce(self._first, op=dist.ReduceOp.MIN)
        scale = self._optimizer.loss_scale
        with sync("detect_nan"):
            forward, late = self._first.tolist()
            is_searching = scale is not None and scale.can_fall(scale.value.item())
        self._first.fill_(_NONE)
        if (place := forward if is_searching else min(forward, late)) != _NONE:
            if self._mesh.rank == 0:
                print(self._describe(place), file=sys.stderr, flush=True)
            raise SystemExit(1)

    def _describe(self, place: int) -> Problem:
        turn, number, rank = (
            place // math.prod(self._radices[n + 1 :]) % radix
            for n, radix in enumerate(self._radices)
        )
        call = self._calls[min(turn, 2 * len(self._calls) - 1 - turn)]
        site = self._sites[call["block"]][number]
        module = f", module `{site['module'].lstrip('/')}`" if site["module"] else ""
        step = self._optimizer.steps + 1
        return Problem(
            f"the result of `{site['operator']}` is not finite, in step {step}",
            at=f"{site['file']}:{site['line']}  {site['text']}" if site["file"] else None,
            note=f"rank {rank}, block `{call['block']}`, layer `{call['name']}`{module}, "
            f"phase {site['phase']}, micro-batch {place // math.prod(self._radices)}\n"
            f"it is check {number} of that block in blocks.py",
            help="the step changed no weight; debug.watch shows where norms grow before it",
        )
