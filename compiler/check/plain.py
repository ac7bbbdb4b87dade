"""The user's own module, trained on the CPU by autograd and torch.optim."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.backends.runtime.modes import is_muons
from shardwright.backends.runtime.optimizer import parameter_rules
from shardwright.backends.runtime.schedule import learning_rate
from shardwright.compiler.check import dropout
from shardwright.compiler.check.balance import Balance, Choices
from shardwright.compiler.check.boundaries import Boundary, find_boundaries
from shardwright.compiler.check.measure import Key, Sample, Trial, Values, norm
from shardwright.compiler.check.muon import PlainMuon
from shardwright.compiler.check.plan import Plan
from shardwright.compiler.check.rounding import Rounding
from shardwright.compiler.check.taps import Taps
from shardwright.compiler.models import load_model
from shardwright.compiler.models.tensors import list_tensors
from shardwright.compiler.task import Fields, task_of
from shardwright.compiler.tuning import Tuning, tune
from shardwright.ir.diagnostics import UserError
from shardwright.ir.operators import IGNORED_TARGET
from shardwright.ir.torch_internals import TorchDispatchMode

Batch = Mapping[Sample, Fields]
"""All of a step's micro-batches."""
Mode = AbstractContextManager[Any] | None
"""What the forward runs under."""

NUDGE = 1e-5
"""Well above the rounding that builds up in a forward pass, and well below any tolerance."""
FP64_MARGIN = 10
"""The program's rounding is another draw than the plain model's, from other kernels."""
NUDGE_MARGIN = 2
HALF_MARGIN, HALF_DRAWS = 3, 16
"""A single number's 16-bit error can be small by chance in one draw, but hardly in all of these."""


class Plain:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        base = load_model(plan.model, plan.model_folder)
        self._model = tune(base, Tuning.of(plan.settings["model"]))
        self._task = task_of(plan.settings)
        self._balance = Balance(
            self._model.module,
            plan.settings["train"]["balance_loss"],
            partial(self._task.run, self._model),
        )
        self._named = list_tensors(self._model.module)
        self._refuse_another_model()
        self.tensors = {named.name: named.tensor for named in self._named}
        self.parameters = {n.name: n.tensor for n in self._named if not n.is_buffer}
        self._rules = parameter_rules(plan.settings["optimizer"], plan.layout["parameters"])
        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        self.muons: dict[str, PlainMuon] = {}
        """`update` leaves these their last half to take."""

        firsts: dict[nn.Module, str] = {}
        modules = self._model.module.named_modules(remove_duplicate=False)
        self.boundaries = find_boundaries(
            plan, {path: firsts.setdefault(module, path) for path, module in modules}
        )

    def _refuse_another_model(self) -> None:
        ours = {named.name: list(named.tensor.shape) for named in self._named}
        theirs = {name: entry["shape"] for name, entry in self._plan.layout["parameters"].items()}
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise UserError(
                    f"`{self._model.name}` has changed since the program was compiled",
                    note=f"`{name}` is {ours.get(name, 'missing')} in the model "
                    f"and {theirs.get(name, 'missing')} in the program",
                    help="compile again",
                )

    def start_from(self, read: Callable[[str], Tensor | None]) -> None:
        """Take the program's values. It has none for buffers that it neither uses nor saves."""
        for named in self._named:
            values = read(named.name)
            if values is None:
                values = self._model.buffer_values.get(named.name, torch.zeros(named.tensor.shape))
            values = values.to(named.tensor.dtype)
            if not named.is_buffer:
                values = nn.Parameter(values, named.tensor.requires_grad)
            vars(values).update(vars(named.tensor))
            torch.utils.swap_tensors(named.tensor, values)  # The module may hold it in a list too.

    def run(self, batch: Batch, forward_mode: Mode = None) -> Values:
        """The forward and backward of one step, with everything that is compared."""
        tokens = sum(map(self._task.weight, batch.values())) or 1
        values: Values = {}
        masks_documents = self._plan.settings["data"].get("mask_documents")
        run = self._run_apart if masks_documents else self._run_together
        with torch.enable_grad(), dropout.without_dropout(dropout.IN_MODEL):
            for sample, micro_batch in batch.items():
                values.update(run(sample, micro_batch, tokens, forward_mode))
        losses = [values[self._loss_key(sample)] for sample in batch]
        gradients = []
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                gradients.append(norm(parameter.grad))
                values[Key("gradient", name)], parameter.grad = parameter.grad, None
        values[Key("loss")] = torch.stack(losses).double().sum() / tokens
        values[Key("gradient norm")] = torch.tensor(gradients, dtype=torch.float64).norm()
        return values

    def _run_together(self, sample: Sample, batch: Fields, count: float, mode: Mode) -> Values:
        return self._differentiate(sample, batch, Taps(*self._watched(sample)), count, mode)

    def _run_apart(self, sample: Sample, batch: Fields, count: float, mode: Mode) -> Values:
        """Each document alone. Their values are put side by side, as the program has them."""
        module, boundaries = self._watched(sample)
        by_token = [b for b in boundaries if b.taps[0].type.shape[:2] == batch["ids"].shape]
        parts: dict[Key, list[Tensor]] = defaultdict(list)
        for document, choices in self._balance.with_choices(_documents(batch)):
            taps = Taps(module, by_token, document["ids"].shape)
            found = self._differentiate(sample, document, taps, count, mode, choices)
            for key, value in found.items():
                parts[key].append(value)
        losses = parts.pop(self._loss_key(sample))
        values = {
            key: torch.cat(each, 1).reshape(*batch["ids"].shape, *each[0].shape[2:])
            for key, each in parts.items()
            if len(each) == len(losses)
        }
        return values | {self._loss_key(sample): torch.stack(losses).sum()}

    def _differentiate(
        self,
        sample: Sample,
        batch: Fields,
        taps: Taps,
        count: float,
        mode: Mode,
        choices: Choices = None,
    ) -> Values:
        """`count` is the weight of the whole step."""
        with taps, mode or nullcontext(), self._balance.watching(batch):
            outputs = self._task.run(self._model, {n: t.clone() for n, t in batch.items()})
        outputs = tuple(output.to(torch.get_default_dtype()) for output in outputs)
        loss = objective = self._task.plain_loss(outputs, batch)
        if z_loss := self._plan.settings["train"]["z_loss"]:
            log_sums = outputs[0].logsumexp(-1)[batch["targets"] != IGNORED_TARGET]
            objective = loss + z_loss * log_sums.square().sum()
        del outputs
        objective = self._balance.added_to(objective, choices)
        if objective.requires_grad:
            (objective / count).backward()
        return {self._loss_key(sample): loss.detach(), **dict(taps.values(sample))}

    def _watched(self, sample: Sample) -> tuple[nn.Module, list[Boundary]]:
        is_watched = sample.micro_batch in self._plan.watched
        return self._model.module, self.boundaries if is_watched else []

    def _loss_key(self, sample: Sample) -> Key:
        return Key("loss", len(self._plan.graph.calls) - 1, sample=sample)

    def trials(self, batch: Batch, loss_scale: float) -> list[Trial]:
        """The runs that show how far rounding in the program's precision can move each value.

        A run in fp64 gives fp32's error. That says nothing of a value which lies so near a kink,
        such as ReLU's, that rounding decides its side; one of two runs with the weights nudged in
        opposite directions crosses that kink too.
        """
        if self._plan.dtype != torch.float32:
            runs = (partial(self._run_rounded, batch, loss_scale, n) for n in range(HALF_DRAWS))
            return [Trial(run, HALF_MARGIN, finds_zeros=True) for run in runs]
        return [
            Trial(partial(self._run_in_fp64, batch), FP64_MARGIN, finds_zeros=True),
            *(Trial(partial(self._run_nudged, batch, sign), NUDGE_MARGIN) for sign in (1, -1)),
        ]

    def _run_rounded(self, batch: Batch, loss_scale: float, draw: int) -> Values:
        """Each draw moves the weights as far as rounding does, so all that follows rounds anew."""
        generator, dtype = torch.Generator().manual_seed(draw), self._plan.dtype
        floating = {name: p for name, p in self.parameters.items() if p.is_floating_point()}

        def move(weight: Tensor) -> Tensor:
            noise = torch.rand(weight.shape, generator=generator) - 0.5
            return weight * (1 + torch.finfo(dtype).eps * noise)

        with self._changed(floating, move):
            return self.run(batch, Rounding(dtype, loss_scale, floating.values()))

    def _run_in_fp64(self, batch: Batch) -> Values:
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64)
            with self._changed(self.tensors, _widen), _InFp64():
                return self.run(batch)
        except (RuntimeError, TypeError, AssertionError):
            return {}  # A user's kernel may take fp32 alone. The nudged runs remain.
        finally:
            torch.set_default_dtype(default)

    def _run_nudged(self, batch: Batch, sign: int) -> Values:
        """With every weight moved a little, one way or the other."""
        generator = torch.Generator().manual_seed(0)

        def nudge(weight: Tensor) -> Tensor:
            noise = torch.randn(weight.shape, generator=generator)
            return weight * (1 + sign * NUDGE * noise) if weight.is_floating_point() else weight

        with self._changed(self.parameters, nudge):
            return self.run(batch)

    @staticmethod
    @contextmanager
    def _changed(
        tensors: Mapping[str, Tensor], change: Callable[[Tensor], Tensor]
    ) -> Iterator[None]:
        kept = {tensor: tensor.data for tensor in tensors.values()}
        try:
            for tensor, data in kept.items():
                tensor.data = change(data)
            yield
        finally:
            for tensor, data in kept.items():
                tensor.grad, tensor.data = None, data

    def update(self, name: str, gradient: Tensor, total_norm: float, step: int, done: int) -> None:
        """Clip one parameter's gradient and take torch.optim's step, after `done` updates."""
        settings, parameter = self._plan.settings, self.parameters[name]
        options, (lr_scale, decay) = settings["optimizer"], self._rules[name]
        parameter.grad = gradient
        if (limit := settings["train"]["grad_clip"]) is not None:
            nn.utils.clip_grads_with_norm_([parameter], limit, torch.tensor(total_norm))
        rate = learning_rate(step if options.get("count_skipped", True) else done + 1, settings)
        if is_muons(self._plan.layout["parameters"][name]):
            if name not in self.muons:
                self.muons[name] = PlainMuon(parameter, options, decay)
            self.muons[name].advance(gradient, lr_scale * rate)
        else:
            if name not in self._optimizers:
                self._optimizers[name] = _optimizer(options)([parameter], weight_decay=decay)
            self._optimizers[name].param_groups[0]["lr"] = lr_scale * rate
            self._optimizers[name].step()
        parameter.grad = None


def _optimizer(options: Mapping[str, Any]) -> Callable[..., torch.optim.Optimizer]:
    if options["name"] == "sgd":
        return partial(torch.optim.SGD, momentum=options["momentum"])
    kind = torch.optim.Adam if options["name"] == "adam" else torch.optim.AdamW
    return partial(kind, betas=tuple(options["betas"]), eps=options["eps"])


def _documents(batch: Fields) -> Iterator[list[Fields]]:
    """For each sample, each of its documents as a batch of its own."""
    for row, documents in enumerate(batch["documents"]):
        lengths = documents.unique_consecutive(return_counts=True)[1].tolist()
        ids, targets = (batch[name][row, None].split(lengths, 1) for name in ("ids", "targets"))
        yield [{"ids": i, "targets": t} for i, t in zip(ids, targets, strict=True)]


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value
    if isinstance(value, list | tuple):
        return [_widen(item) for item in value]
    return torch.float64 if value is torch.float32 else value


class _InFp64(TorchDispatchMode):
    """Models cast to fp32 for their norms and softmax, meaning the highest precision."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: _widen(value) for name, value in (kwargs or {}).items()}
        kept = 1 if func.is_view or func._schema.is_mutable else 0
        return func(*args[:kept], *_widen(args[kept:]), **kwargs)
