"""The experts' balance loss in the plain model, found with hooks and in autograd's graph."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwright.compiler.task import Fields
from shardwright.compiler.trace.experts import expert_modules, routed_arguments
from shardwright.ir.operators import IGNORED_TARGET

Choices = list[Tensor] | None
"""For each call of some experts, how often the whole of each sample chose each one."""

_PRODUCTS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.einsum)


class Routing(NamedTuple):
    """Of one call of some experts, as [samples, experts]: sums over the tokens that count."""

    choices: Tensor
    probabilities: Tensor | None
    """None where no gradient could reach a router."""


class Routings(TorchFunctionMode):
    """Collects the routings of one forward."""

    def __init__(self, targets: Tensor) -> None:
        super().__init__()
        self.found: list[Routing] = []
        self._counted = (targets != IGNORED_TARGET).unsqueeze(-1)
        self._products: dict[Any, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _PRODUCTS and result.grad_fn is not None:
            self._products[result.grad_fn] = result
        return result

    def note(self, module: Any, args: Any, kwargs: Any) -> None:
        _, chosen, weights = routed_arguments(module, args, kwargs)
        shape = *self._counted.shape[:2], len(module.down_proj)
        choices = (F.one_hot(chosen.long(), shape[2]).sum(1).view(shape) * self._counted).sum(1)
        scores = self._scores(weights, torch.Size(shape))
        if scores is not None:
            scores = (scores / scores.sum(-1, keepdim=True) * self._counted).sum(1)
        self.found.append(Routing(choices, scores))

    def _scores(self, weights: Tensor, shape: torch.Size) -> Tensor | None:
        pending, seen = deque([(weights.grad_fn, False)]), set()
        while pending:
            node, is_sigmoid = pending.popleft()
            if node is None or node in seen:
                continue
            seen.add(node)
            if (logits := self._products.get(node)) is None:
                is_sigmoid |= node.name().startswith("Sigmoid")
                pending += [(earlier, is_sigmoid) for earlier, _ in node.next_functions]
            elif (logits.shape[-1], logits.numel()) == (shape[-1], shape.numel()):
                logits = logits.view(shape).to(torch.get_default_dtype())
                return logits.sigmoid() if is_sigmoid else logits.softmax(-1)
        return None


class Balance:
    """With a weight of 0 it watches nothing and adds nothing."""

    def __init__(self, root: nn.Module, weight: float, run: Callable[[Fields], object]) -> None:
        self._root, self._weight, self._run = root, weight, run
        self._found: list[Routing] = []

    @contextmanager
    def watching(self, batch: Fields) -> Iterator[None]:
        """Around a forward."""
        with ExitStack() as stack:
            if self._weight:
                routings = stack.enter_context(Routings(batch["targets"]))
                for module in expert_modules(self._root):
                    hook = module.register_forward_pre_hook(routings.note, with_kwargs=True)
                    stack.enter_context(hook)
                self._found = routings.found
            yield

    def added_to(self, loss: Tensor, choices: Choices = None) -> Tensor:
        """The summed loss of the last forward, with its counted tokens' terms in all layers."""
        found, self._found = self._found, []
        for number, (own, probabilities) in enumerate(found):
            if probabilities is not None:
                counts = choices[number] if choices else own
                shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
                loss = loss + self._weight * counts.shape[1] * (shares * probabilities).sum()
        return loss

    def with_choices(self, samples: Iterable[list[Fields]]) -> Iterator[tuple[Fields, Choices]]:
        """Each document of these samples, with the choices of all that its sample has."""
        for documents in samples:
            counts = []
            for document in documents if self._weight else ():
                with torch.no_grad(), self.watching(document):
                    self._run(document)
                counts.append([routing.choices for routing in self._found])
            choices = [torch.stack(each).sum(0) for each in zip(*counts, strict=True)]
            yield from ((document, choices) for document in documents)
