"""What a block meets while it is traced, in the place of gradients, probes and collectives."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, Self
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from .. import attention, collectives, experts, kernels, matmul, ring
from .outside import Scope, Site, describe, outside


class Recorder:
    """Collects the sites of one graph."""

    def __init__(self) -> None:
        self.sites: list[Site] = []

    def add(self, function: Callable[..., Any], arguments: Any) -> int:
        """A site that calls `function(scope, *arguments)`, with the graph's tensors of the time."""
        leaves, structure = pytree.tree_flatten(arguments)
        fixed = blanked(leaves)

        def site(scope: Scope, tensors: list[Tensor]) -> list[Tensor]:
            found = [leaf.find(scope) if isinstance(leaf, Held) else leaf for leaf in fixed]
            return tensors_in(function(scope, *structure.unflatten(filled(found, tensors))))

        self.sites.append(site)
        return len(self.sites) - 1

    def call(
        self, function: Callable[..., Any], *arguments: Any, like: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        site = self.add(function, arguments)
        return outside(torch.empty(1), site, tensors_in(arguments), describe(like))[1:]

    def effect(self, function: Any, *args: Any, **options: Any) -> None:
        def run(_: Scope, function: Any, args: Any, options: Any) -> None:
            function(*args, **options)

        self.call(run, function, args, options)

    @contextmanager
    def installed(self) -> Iterator[None]:
        stand_ins: list[tuple[ModuleType, str, Callable[..., Any]]] = [
            (kernels, "add_outer", self._accumulate),
            (kernels, "add_rows", self._accumulate),
            (kernels, "add_widened", self._accumulate),
            (experts, "add_outer", self.effect),
            *((experts, name, self._by_counts) for name in experts.READ_COUNTS),
            (dist, "all_reduce", self._all_reduce),
            (collectives, "all_gather", self._resize),
            (collectives, "reduce_scatter", self._resize),
            (collectives, "all_to_all", self._resize),
            (ring, "forward", self._ring_forward),
            (ring, "backward", self._ring_backward),
            (matmul, "onednn_linear", self._linear),
            (attention, "forward", _attend),
            (attention, "backward", _attend_backward),
        ]
        with ExitStack() as stack:
            for module, name, stand_in in stand_ins:
                original = getattr(module, name)
                stack.enter_context(patch.object(module, name, partial(stand_in, original)))
            yield

    def _accumulate(self, add: Any, grad: Any, *args: Any, **options: Any) -> Any:
        """Inductor would make a temporary of the gradient's size, and copy the flat buffer."""
        run = partial(self.effect, add) if isinstance(grad, Held) else add
        return run(grad, *args, **options)

    def _linear(self, linear: Any, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        """Inductor would copy a transposed weight."""
        like = x.new_empty(*x.shape[:-1], len(weight))
        return self.call(lambda _, *args: linear(*args), x, weight, bias, like=[like])[0]

    def _by_counts(self, kernel: Any, *args: Any, **options: Any) -> Any:
        """Its work depends on how many tokens each expert got. The shapes of its results do not."""
        with disable_proxy_modes_tracing():
            like = kernel(*args, **options)
        results = self.call(lambda _, *args: kernel(*args, **options), *args, like=tensors_in(like))
        return results[0] if isinstance(like, Tensor) else results

    def _ring_forward(self, forward: Any, q: Tensor, *args: Any, **options: Any) -> Any:
        """A ring has nothing to fuse between its transfers, so all of it runs outside."""
        like = [torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)]
        out, *stats = self.call(_with_plain_scale, forward, (q, *args), options, like=like)
        return out, tuple(stats)

    def _ring_backward(self, backward: Any, *args: Any, **options: Any) -> Any:
        like = list(map(torch.empty_like, args[1:4]))
        return self.call(_with_plain_scale, backward, args, options, like=like)

    def _all_reduce(self, reduce: Any, x: Tensor, group: Any, async_op: bool = False) -> Any:
        def start(x: Tensor) -> tuple[Any, ...]:
            total = x.clone(memory_format=torch.contiguous_format)
            return reduce(total, group=group, async_op=async_op), total

        return self._transfer(start, x, x, async_op)

    def _resize(
        self, collective: Any, output: Tensor, x: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        length = len(output)

        def start(x: Tensor) -> tuple[Any, ...]:
            # The graph may use the memory of x again before the wait.
            sent, result = x.clone() if async_op else x, x.new_empty(length)
            return collective(result, sent, group, async_op), result, sent

        return self._transfer(start, output, x, async_op)

    def _transfer(self, start: Any, output: Tensor, x: Tensor, async_op: bool) -> Any:
        number = len(self.sites)

        def finish(scope: Scope) -> Tensor:
            work, result, *_ = scope.pop(number)
            if async_op:
                work.wait()
            return result

        def wait() -> None:
            output.copy_(self.call(finish, like=[output])[0])

        self.call(lambda scope, x: scope.update({number: start(x)}), x)
        return SimpleNamespace(wait=wait) if async_op else wait()


class Held:
    """An argument with a state, or a part of one. Calling it or adding to it makes a site."""

    def __init__(self, recorder: Recorder, find: Callable[[Scope], Any]) -> None:
        self._recorder, self.find = recorder, find

    def __getattr__(self, name: str) -> "Held":
        if name.startswith("_"):
            raise AttributeError(name)
        return Held(self._recorder, lambda scope: getattr(self.find(scope), name))

    def __getitem__(self, key: str) -> "Held":
        return Held(self._recorder, lambda scope: self.find(scope)[key])

    def __call__(self, *args: Any, **options: Any) -> None:
        self._recorder.effect(self, *args, **options)

    def __iadd__(self, x: Tensor) -> Self:
        self._recorder.effect(operator.iadd, self, x)
        return self

    def __setitem__(self, key: str, value: "Held") -> None:
        """Ends `dw[key] += x`, which adds in place."""


def _with_plain_scale(_: Scope, attend: Any, args: Any, options: dict[str, Any]) -> Any:
    return attend(*args, **{**options, "scale": float(options["scale"])})


def _attend(forward: Any, q: Tensor, *args: Any, scale: Any, **options: Any) -> Any:
    """A scale that differs between layers is a tensor here, and the kernels take a number."""
    if isinstance(scale, Tensor):
        q, scale = q * scale, 1.0
    return forward(q, *args, scale=scale, **options)


def _attend_backward(
    backward: Any, dy: Tensor, q: Tensor, *args: Any, scale: Any, **options: Any
) -> Any:
    if not isinstance(scale, Tensor):
        return backward(dy, q, *args, scale=scale, **options)
    dq, dk, dv = backward(dy, q * scale, *args, scale=1.0, **options)
    return dq * scale, dk, dv


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def filled(leaves: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """`leaves`, with the next of `tensors` wherever it has the class `Tensor` itself."""
    remaining = iter(tensors)
    return [next(remaining) if leaf is Tensor else leaf for leaf in leaves]


def blanked(leaves: Sequence[Any]) -> list[Any]:
    """What `filled` takes."""
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
