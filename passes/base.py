"""What a pass is, and how a list of them runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

from shardwright.ir.diagnostics import VerificationError
from shardwright.ir.graph import Graph
from shardwright.ir.program import Program
from shardwright.ir.verify import verify

In = TypeVar("In", Graph, Program)
Out = TypeVar("Out", Graph, Program)


class Pass(ABC, Generic[In, Out]):
    """A frozen dataclass whose fields are its slice of the strategy."""

    name: ClassVar[str]
    requires: ClassVar[frozenset[str]] = frozenset()
    """The passes that must have run."""
    precedes: ClassVar[frozenset[str]] = frozenset()
    """The passes that must not have run yet."""

    def concerns(self, ir: In) -> bool:
        """False leaves the pass out of a history, where the IR has nothing that it could change."""
        return True

    @abstractmethod
    def apply(self, ir: In) -> Out: ...


def check_order(passes: Iterable[Pass[Any, Any]], done: Iterable[str] = ()) -> None:
    names = set(done)
    for step in passes:
        if missing := step.requires - names:
            raise VerificationError(f"{step.name} needs {', '.join(sorted(missing))} first")
        if late := step.precedes & names:
            raise VerificationError(f"{step.name} must come before {', '.join(sorted(late))}")
        names.add(step.name)


class History:
    """The IR after each pass that has run, verified."""

    def __init__(self, traced: Graph) -> None:
        verify(traced)
        self._after: dict[str, Graph | Program] = {"trace": traced}

    def run(self, *passes: Pass[Any, Any]) -> Any:
        """Apply more passes and return the newest IR. Their order is checked before any runs."""
        check_order(passes, self._after)
        *_, ir = self._after.values()
        for step in passes:
            if not step.concerns(ir):
                continue
            before, ir = ir, step.apply(ir)
            self._after[step.name] = ir
            try:
                if ir is not before:
                    verify(ir, verified=before)
            except VerificationError as error:
                raise VerificationError(f"after the {step.name} pass: {error}") from error
        return ir

    def __getitem__(self, name: str) -> Any:
        return self._after[name]

    def __iter__(self) -> Iterator[tuple[str, Graph | Program]]:
        return iter(self._after.items())
