"""The program and the plain model, step by step."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardwright.compiler.check.job import START_SECONDS, Fault, Job, Launcher, start_job
from shardwright.compiler.check.measure import (
    EPSILON,
    Key,
    Kind,
    Measurement,
    Sample,
    Values,
    Whole,
    Yardstick,
    assemble,
    distance,
    measure,
    norm,
)
from shardwright.compiler.check.messages import LossScale, Piece
from shardwright.compiler.check.muon import SEEN
from shardwright.compiler.check.plain import Plain
from shardwright.compiler.check.plain_optimizer import PlainOptimizer
from shardwright.compiler.check.plan import Plan, read_plan
from shardwright.compiler.check.report import Report
from shardwright.compiler.check.resources import choose_device, require_memory
from shardwright.compiler.check.results import CallResults
from shardwright.compiler.check.trials import rounding_trials
from shardwright.compiler.launch import start_in_background
from shardwright.compiler.task import Fields
from shardwright.ir.diagnostics import UserError

ANOTHER_VALUE = 0.05
"""A boundary value that is this far off, while the loss and all gradients agree, is not wrong: it
is another value than the plain model has there, as after an edit that moves work between calls."""
_AT_BOUNDARIES = ("output", "input gradient")


def check(
    out: Path,
    *,
    steps: int = 3,
    device: str | None = None,
    timeout: float | None = None,
    say: Callable[[str], None] = lambda line: None,
    launcher: Launcher = start_in_background,
) -> Report:
    """Train the program in `out` beside the plain model. Wrong input raises `UserError`."""
    plan = read_plan(out)
    device = choose_device(plan, device)
    require_memory(plan, device)
    steps = min(steps, plan.settings["train"]["steps"])
    report = Report(plan)
    say(report.heading(steps, device))
    with start_job(plan, device, launcher) as job:
        comparison = _Comparison(plan, job, Plain(plan), report, timeout)
        try:
            job.connect()
            for step in range(1, plan.settings["train"]["steps"] + 1):
                say(comparison.take_step(step))
                if comparison.updates == steps:
                    break
        except Fault as fault:
            report.fault = fault
    if not (report.fault or comparison.updates):
        raise UserError(
            "the gradients overflow in every step of the run, so there are none to compare",
            help="compile with more train.steps, or a lower train.loss_scale.initial",
        )
    return report


class _Comparison:
    def __init__(
        self, plan: Plan, job: Job, plain: Plain, report: Report, timeout: float | None
    ) -> None:
        self._plan, self._job, self._plain, self._report = plan, job, plain, report
        self._timeout = timeout
        self._optimizer = PlainOptimizer(plan, plain.parameters)
        self._results = CallResults(plan, job, plain.boundaries, report)
        self._places = [plan.coordinates(rank) for rank in range(plan.ranks)]
        self._step = 0
        self._scale = LossScale()
        self.updates = 0
        """The steps so far, less those that fp16 skipped."""

    def take_step(self, step: int) -> str:
        """Returns a line that says how it went; raises `Fault` where the two part."""
        job, plain, self._step = self._job, self._plain, step
        batch = self._next_batch()
        started = time.monotonic()
        expected = plain.run(batch)
        # The ranks repeat some of that work, and may share one core.
        seconds = self._timeout or 60 + (10 + self._plan.ranks) * (time.monotonic() - started)
        loss, grad_norm = (float(expected[Key(kind)]) for kind in ("loss", "gradient norm"))
        if not math.isfinite(loss + grad_norm):
            raise UserError(
                f"the plain model itself has loss {loss} and gradient norm {grad_norm} "
                f"in step {step}, so there is nothing to compare",
                help="check fewer steps, or lower optimizer.lr" if step > 1 else None,
            )
        trials = rounding_trials(plain, batch, self._plan.dtype, self._scale.value)
        yardstick = Yardstick(expected, trials)

        losses = job.run_to("gradients", seconds)
        norms: list[float] = []
        found = [
            *self._results.compare(step, expected, self._scale.value),
            *self._loss(losses, expected),
            *self._gradients(expected, norms),
        ]
        if self._scale.can_fall and not math.isfinite(sum(norms)):
            return self._skip(found, yardstick, seconds)
        yardstick.apply(found)
        if all(each.agrees for each in found if each.key.kind not in _AT_BOUNDARIES):
            others = {m.key[:3] for m in found if not m.agrees and m.error > ANOTHER_VALUE}
            found = [each for each in found if each.key[:3] not in others]
        self._report.add(found)

        allowed = self._update_plain(math.hypot(*norms))
        results = job.run_to("update", seconds)
        kinds: tuple[Kind, ...] = ("loss", "gradient norm")
        found = [
            self._number(Key(kind), numbers, expected)
            for kind, numbers in zip(kinds, zip(*results, strict=True), strict=True)
        ]
        yardstick.apply(found)
        found += self._finish_muon(allowed)
        self._report.add([*found, *self._updates(allowed)])
        self._require_rounded_masters()
        self.updates += 1
        return (
            f"step {step}  loss {results[0][0]:.6f} (plain {loss:.6f})  "
            f"grad_norm {results[0][1]:.6g} (plain {grad_norm:.6g})"
        )

    def _skip(self, found: Sequence[Measurement], yardstick: Yardstick, seconds: float) -> str:
        """A step that overflows must still have the right loss, and must change no weight."""
        losses = [each for each in found if each.key.kind == "loss"]
        yardstick.apply(losses)
        self._job.run_to("update", seconds)
        unchanged = dict.fromkeys(self._plain.parameters, (0.0, 0.0))
        self._report.add([*losses, *self._updates(unchanged)])
        return f"step {self._step}  skipped: the gradients overflow at scale {self._scale.value:g}"

    def _require_rounded_masters(self) -> None:
        """One update is too small a change to show in the next step's 16-bit values."""
        for rank, buckets in enumerate(self._job.ask("stale", None)):
            if buckets:
                raise self._report.stale_weights(buckets[0], rank, self._step)

    def _next_batch(self) -> dict[Sample, Fields]:
        plan = self._plan
        orders = plan.result_counts(), plan.watched, plan.has_dropout
        batches = self._job.run_to("batch", max(self._timeout or 0, START_SECONDS), orders)
        if self._step == 1:
            self._plain.start_from(self._starting_values)
        batch: dict[Sample, Fields] = {}
        _, self._scale = batches[0]
        for place, (micro_batches, _) in zip(self._places, batches, strict=True):
            for index, tokens in enumerate(micro_batches):
                batch.setdefault(Sample(place["dp"], index), tokens)
        return batch

    def _starting_values(self, name: str) -> Tensor | None:
        whole = self._fetch("weights", name)
        if whole and whole.spread:
            raise self._report.unequal_start(name, whole.outlier)
        return whole.values if whole else None

    def _fetch(self, request: str, name: str) -> Whole | None:
        answers = enumerate(self._job.ask(request, name))
        pieces = [(rank, piece) for rank, answer in answers for piece in answer]
        for _, piece in pieces if request == "grads" else ():
            piece.values.div_(self._scale.value)
        return assemble(self._plain.tensors[name].shape, pieces)

    def _loss(self, losses: Sequence[float | None], expected: Values) -> Iterator[Measurement]:
        """The step's loss, as the ranks hand it to the optimizer."""
        terms = (
            loss or 0.0 for loss, place in zip(losses, self._places, strict=True) if not place["tp"]
        )
        yield self._number(Key("loss"), [sum(terms)], expected)

    def _number(self, key: Key, numbers: Sequence[float], expected: Values) -> Measurement:
        tensors = torch.tensor(numbers, dtype=torch.float64)
        whole = assemble((), [(rank, Piece((), each)) for rank, each in enumerate(tensors)])
        assert whole is not None
        return measure(self._step, key, whole, expected[key])

    def _gradients(self, expected: Values, norms: list[float]) -> Iterator[Measurement]:
        """Also collects the norms of the program's. A side that has no gradient counts as zero."""
        for name, parameter in self._plain.parameters.items():
            key, found = Key("gradient", name), self._fetch("grads", name)
            if found or key in expected:
                zeros = torch.zeros(()).expand(parameter.shape)
                found = found or Whole(zeros)
                norms.append(norm(found.values))
                yield measure(self._step, key, found, expected.get(key, zeros))

    def _update_plain(self, total_norm: float) -> dict[str, tuple[float, float]]:
        """Step on the program's own gradients, since Adam turns a zero one's rounding into a step.

        Returns how far each parameter has moved, and its own rounding.
        """
        allowed = {}
        for name, parameter in self._plain.parameters.items():
            before = parameter.detach().clone()
            if gradient := self._fetch("grads", name):
                self._optimizer.update(name, gradient.values, total_norm, self._step, self.updates)
            allowed[name] = distance(parameter.detach(), before), EPSILON * norm(before)
        return allowed

    def _finish_muon(self, allowed: dict[str, tuple[float, float]]) -> Iterator[Measurement]:
        """Compares its directions, steps along the program's own, and notes how far that was."""
        for name, muon in self._optimizer.muons.items():
            missing = Whole(torch.full_like(muon.direction, math.nan))
            direction, unit_step = (self._fetch(what, name) or missing for what in SEEN)
            yield measure(self._step, Key("direction", name), direction, muon.direction)
            before = muon.weights.clone()
            muon.step(unit_step.values)
            allowed[name] = distance(muon.weights, before), EPSILON * norm(before)

    def _updates(self, allowed: Mapping[str, tuple[float, float]]) -> Iterator[Measurement]:
        """Also gives the plain model the program's weights, so that no error builds up."""
        for name, (moved, rounding) in allowed.items():
            if found := self._fetch("weights", name):
                ours = self._plain.parameters[name].detach()
                key = Key("update", name)
                yield measure(self._step, key, found, ours, size=moved, slack=rounding)
                ours.copy_(found.values)
