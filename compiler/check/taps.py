"""Reading the values between calls out of the plain model, with hooks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from shardwright.compiler.check.boundaries import Boundary, Tap
from shardwright.compiler.check.measure import Key, Sample
from shardwright.compiler.check.rounding import tensors_in


class Taps(ExitStack):
    """While entered, records the tensors that boundaries name, and later their gradients.

    For a run on one document, `tokens` is the shape of its ids, with which a tensor's then starts.
    """

    def __init__(
        self, root: nn.Module, boundaries: Sequence[Boundary], tokens: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        self._tokens = tokens
        self._boundaries = boundaries
        self._turns: Counter[tuple[str, str]] = Counter()
        self._seen: dict[tuple[Tap, str], Tensor] = {}
        self._taps: dict[str, set[Tap]] = defaultdict(set)
        for tap in (tap for boundary in boundaries for tap in boundary.taps):
            self._taps[tap.module].add(tap)
        for path in self._taps:
            module = root.get_submodule(path)
            before = partial(self._record, path, "argument")
            self.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            after = partial(self._record_result, path)
            self.enter_context(module.register_forward_hook(after))

    def _record_result(self, path: str, module: nn.Module, _: object, result: object) -> None:
        self._record(path, "result", module, result)

    def _record(self, path: str, side: str, _: nn.Module, *passed: object) -> None:
        turn = self._turns[path, side]
        self._turns[path, side] += 1
        for tap in (tap for tap in self._taps[path] if (tap.side, tap.turn) == (side, turn)):
            shape = *self._tokens, *tap.type.shape[len(self._tokens) :]
            tensors = {
                tensor
                for tensor in tensors_in(passed)
                if tensor.shape == shape and tensor.is_floating_point()
            }
            if len(tensors) == 1:
                tensor = tensors.pop()
                self._keep(tap, "forward", tensor)
                if tensor.requires_grad:
                    tensor.register_hook(partial(self._keep, tap, "backward"))

    def _keep(self, tap: Tap, phase: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self._seen[tap, phase] = tensor.detach().clone()

    def values(self, sample: Sample) -> Iterator[tuple[Key, Tensor]]:
        for boundary in self._boundaries:
            for tap in boundary.taps:
                tensor = self._seen.get((tap, boundary.phase))
                if tensor is not None and self._turns[tap.module, tap.side] == tap.turns:
                    yield Key.of(boundary, sample), tensor
                    break
        self._seen.clear()
