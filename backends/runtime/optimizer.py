"""The step: the gradient's norm over all ranks, then an update of the parts that this one owns.

State on the device is stepped a bucket at a time. Offloaded state is stepped page by page in the
lanes, so that one page's reads and writes run under another's arithmetic.
"""

import difflib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .buckets import Bucket
from .errors import UsageError
from .flat import Share
from .lanes import Lane, wait_all
from .layout import Entry
from .loss_scale import LossScale
from .mesh import Mesh
from .model import Model
from .modes import is_muons, moment_kinds
from .muon import Muon, as_descent
from .optimizer_moments import Moments
from .schedule import learning_rate
from .stores import DiskStore, Mode, Part, Store
from .updates import Step, descend, update
from .windows import NORM_CHUNK as NORM_CHUNK  # noqa: PLC0414 (release 0.1.0 has it here)
from .windows import Window, plan_window

CACHED = 2**19
"""Elements that a CPU steps at a time, where it then rounds them: they are still in its cache."""


@dataclass(frozen=True)
class StepResult:
    """The same on every rank. Reading a tensor's value waits for the step to finish."""

    loss: Tensor
    grad_norm: Tensor
    lr: float
    loss_scale: Tensor | None = None


@dataclass(frozen=True)
class _Trained:
    """A bucket with gradients, and its windows by where they start."""

    bucket: Bucket
    grads: Store
    moments: Moments
    windows: Mapping[int, Window]

    @property
    def spans(self) -> list[slice]:
        return [window.span for window in self.windows.values()]

    @property
    def is_streamed(self) -> bool:
        return self.grads.offloaded or self.bucket.owned_weights.offloaded


class Optimizer:
    def __init__(self, mesh: Mesh, model: Model, settings: Mapping[str, Any]) -> None:
        self._mesh = mesh
        self._model = model
        self._settings = settings
        self._options = options = settings["optimizer"]
        self._rules = {
            name: (as_descent(options, entry, rule) if is_muons(entry) else rule, is_muons(entry))
            for name, rule in parameter_rules(options, model.entries).items()
            for entry in [model.entries[name]]
        }
        self.steps = 0
        """Steps taken, skipped ones included: the position in the schedule."""
        self.updates = torch.zeros((), device=mesh.device)
        """Steps that changed the weights, for Adam's bias correction."""
        self.skipped = torch.zeros((), device=mesh.device)
        """Steps that did not. Unlike `updates`, it goes on when the moments start afresh."""
        self._next_lr: float | None = None
        self.loss_scale: LossScale | None = None
        if settings["train"]["precision"] == "fp16":
            self.loss_scale = LossScale(settings["train"]["loss_scale"], mesh.device)

        self._trained = [self._add(b, b.owned_grads) for b in model.buckets if b.owned_grads]
        self._muon = Muon(mesh, model, options) if options["name"] == "muon" else None
        self._on_host = any(each.grads.offloaded for each in self._trained)
        self.moments: list[tuple[str, Share, Part]] = [
            (kind, share, part)
            for each in self._trained
            for share in each.bucket.shares
            if share.grads
            for kind, part in zip(
                moment_kinds(options, share.entry), self._state_of(share, each), strict=True
            )
        ]
        """The state, as (kind, share, a part laid out like the share)."""

    def _state_of(self, share: Share, trained: _Trained) -> list[Part]:
        if self._muon and is_muons(share.entry):
            return [self._muon.momenta[share]]
        return trained.moments.parts(share.weights.span)

    def _add(self, bucket: Bucket, grads: Store) -> _Trained:
        tiers, tier, length = self._model.tiers, bucket.optimizer_tier, bucket.flat.trained_length
        matrices = [share.weights.span for share in bucket.shares if is_muons(share.entry)]
        moments = Moments(tiers, tier, len(moment_kinds(self._options)), length, matrices)
        stride = bucket.windows(grads, bucket.owned_weights)[0].stop if length else 1
        if self._mesh.device.type == "cpu" and bucket.masters is not bucket.owned_weights:
            stride = stride if grads.offloaded or bucket.owned_weights.offloaded else CACHED
        shares, tp = [share for share in bucket.shares if share.grads], self._mesh["tp"]
        windows = {
            start: plan_window(slice(start, min(start + stride, length)), shares, self._rules, tp)
            for start in range(0, length, stride)
        }
        return _Trained(bucket, grads, moments, windows)

    def prepare_step(self) -> None:
        """Work out the rate between steps, when reading from the device holds nothing up."""
        self._next_lr = self._rate(self.steps + 1)

    def _rate(self, step: int) -> float:
        skipped = 0 if self._options["count_skipped"] else int(self.skipped.item())
        return learning_rate(step - skipped, self._settings)

    def step(self, loss: Tensor | None) -> StepResult:
        """Update the weights from the summed gradients, and zero those for the next step.

        `loss` is this rank's part of the step's loss, or None on a stage that has none.
        """
        norms = self._each_window(self._norms, lambda each: each.grads.offloaded)
        squares = torch.cat([*norms, torch.zeros(1, device=self._device())]).square().sum()
        squares = squares.to(self._mesh.device, non_blocking=True)
        if loss is None or self._mesh["tp"].index:
            loss = torch.zeros_like(squares)
        totals = torch.stack([loss.to(squares.dtype), squares])
        self._mesh.sum(totals)
        loss, norm = totals[0], totals[1].sqrt()
        skip = totals.isfinite().all().logical_not().float()

        scale = divisor = None
        if self.loss_scale:
            scale = divisor = self.loss_scale.value
            norm = norm / scale
            self.loss_scale.update(skip)
        if (limit := self._settings["train"]["grad_clip"]) is not None:
            divisor = ((norm + 1e-6) / limit).clamp(min=1.0) * (1 if scale is None else scale)
        self.steps += 1
        lr, self._next_lr = self._next_lr, None
        if lr is None:
            lr = self._rate(self.steps)
        self.skipped += skip
        self.updates += 1 - skip
        # To step on the host, it must wait here for the device.
        step = Step(lr, self.updates, divisor, skip).to(self._device())
        if self._muon:
            self._muon.replace_gradients(step)
        self._each_window(partial(self._update, step), lambda each: each.is_streamed)
        self._model.zero_grads()
        return StepResult(loss, norm, lr, scale)

    def _device(self) -> torch.device:
        return torch.device("cpu") if self._on_host else self._mesh.device

    def _each_window(
        self, job: Callable[..., Any], in_lanes: Callable[[_Trained], bool]
    ) -> list[Any]:
        """The results of `job(bucket, window, lane)`, in a fixed order."""
        lanes, results, transfers = self._model.tiers.lanes, [], []
        for each in self._trained:
            if in_lanes(each):
                transfers.append(lanes.start(partial(job, each), each.spans))
            else:
                results += [job(each, window, None) for window in each.spans]
        return results + wait_all(transfers)

    def _norms(self, trained: _Trained, window: slice, lane: Lane | None) -> Tensor:
        planned = trained.windows[window.start]
        with trained.grads.open(window, "r", lane.buffers[0] if lane else None) as grads:
            chunks = [grads[span] for span in planned.counted] or [grads.new_zeros(1)]
            screened = [grads[span] for span in planned.screened]
            norms = torch.stack(torch._foreach_norm(chunks + screened))
            if screened:
                norms[len(chunks) :] *= 0  # which leaves only a NaN, and makes one of an infinity
            return norms

    def _update(self, step: Step, trained: _Trained, window: slice, lane: Lane | None) -> None:
        bucket, buffers = trained.bucket, list(lane.buffers if lane else ())
        visits_device = bucket.masters.offloaded and not self._on_host

        def opened(store: Store, mode: Mode, span: slice = window) -> Tensor:
            buffer = buffers.pop() if isinstance(store, DiskStore) else None
            return stack.enter_context(store.open(span, mode, buffer))

        with ExitStack() as stack:
            grads = opened(trained.grads, "r")
            if lane and visits_device:
                masters = lane.on_device[: len(grads)]
                bucket.masters.load(window, masters, lane.buffers[-1])
            else:
                masters = opened(bucket.masters, "rw")
            moments = [opened(p.store, "rw", p.span) for p in trained.moments.parts(window)]

            for (rule, by_muon), spans in trained.windows[window.start].stepped.items():
                tensors = [[flat[s] for s in spans] for flat in (masters, grads)]
                if by_muon:
                    descend(step, rule, tensors)
                else:
                    packed = trained.moments.within(window, spans)
                    tensors += [[moment[s] for s in packed] for moment in moments]
                    update(self._options, step, rule, tensors)

            if lane and (visits_device or bucket.masters is not bucket.owned_weights):
                # If the last buffer is in use, it holds the gradients, which are done with.
                bucket.owned_weights.save(window, masters, lane.buffers[-1])
            elif bucket.masters is not bucket.owned_weights:
                opened(bucket.owned_weights, "w").copy_(masters)


def parameter_rules(
    options: Mapping[str, Any], entries: Mapping[str, Entry]
) -> dict[str, tuple[float, float]]:
    """Each trained parameter's (lr_scale, weight_decay). The last group that matches it wins.

    `options` are the `optimizer` settings. Raises `UsageError` for a group that matches nothing.
    """
    trained = {name: entry for name, entry in entries.items() if entry["role"] == "trainable"}
    on_all = options.get("weight_decay_on") == "all"
    matrices = {n for n, entry in trained.items() if entry["shape"][1:] and "vectors" not in entry}
    decays = {n: options["weight_decay"] if on_all or n in matrices else 0.0 for n in trained}
    rules = {name: (1.0, decay) for name, decay in decays.items()}
    for group in options["groups"]:
        pattern = group["match"]
        matches = [
            name
            for name, entry in trained.items()
            if any(fnmatchcase(alias, pattern) for alias in (name, *entry["aliases"]))
        ]
        if not matches:
            examples = difflib.get_close_matches(pattern, trained, n=3, cutoff=0)
            raise UsageError(
                f"`{pattern}` matches no trained parameter",
                at="optimizer.groups",
                note="the nearest names are " + ", ".join(f"`{name}`" for name in examples),
                help="a pattern must match a whole name; `*` stands for any text",
            )
        decay = group.get("weight_decay")
        for name in matches:
            rules[name] = group.get("lr_scale", 1.0), decays[name] if decay is None else decay
    for name in (name for name, entry in trained.items() if is_muons(entry)):
        rules[name] = rules[name][0] * options["muon_lr_scale"], rules[name][1]
    return rules
