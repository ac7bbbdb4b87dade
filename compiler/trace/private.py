"""Every private PyTorch name that tracing relies on. Look here first after a torch upgrade."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Overload = Any
"""One overload of an operator, such as `torch.ops.aten.add.Tensor`."""
Handler = Callable[[Overload, tuple[Any, ...], dict[str, Any]], Any]

MODULE_CALL = nn.Module._call_impl.__code__
untraced = _disable_current_modes


class EmptyTensor(torch.Tensor):
    """A tensor that says it is on the CPU and has no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def create(cls, shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> Any:
        return cls._make_wrapper_subclass(
            cls, shape, strides=strides, dtype=dtype, device=torch.device("cpu")
        )

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this tensor was left behind by a trace and holds no data")

    def take_shape_of(self, other: "EmptyTensor") -> None:
        with torch._C._DisableTorchDispatch():
            torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]

    def pass_for_parameter(self) -> None:
        self._is_param = True


class _Interceptor(TorchDispatchMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


@contextmanager
def intercept_operators(handler: Handler) -> Iterator[None]:
    """Send every operator to `handler`. With autograd's layer off, composite ones come whole."""
    view_tracking = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    with (
        torch._C._AutoDispatchBelowAutograd(),
        torch._C._ExcludeDispatchKeyGuard(view_tracking),
        _Interceptor(handler),
    ):
        yield


@contextmanager
def intercept_functions(handler: Callable[..., Any]) -> Iterator[None]:
    """Send every `autograd.Function` call to `handler(cls, *args, **kwargs)`.

    The patch sits below `Function.apply`, which models often bind to a name at import.
    """
    _SingleLevelFunction.apply = classmethod(handler)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]


@contextmanager
def intercept_autocast(region: Callable[[bool], AbstractContextManager[None]]) -> Iterator[None]:
    """Enter `region(enabled)` in place of autocast, which the operators would not show."""
    entered: list[AbstractContextManager[None]] = []

    def enter(context: torch.autocast) -> torch.autocast:
        entered.append(region(context._enabled))
        entered[-1].__enter__()
        return context

    def leave(context: torch.autocast, *error: Any) -> None:
        entered.pop().__exit__(None, None, None)

    with patch.multiple(torch.autocast, __enter__=enter, __exit__=leave):
        yield


def schema(overload: Overload) -> torch.FunctionSchema:
    return overload._schema


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def backward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that autograd would call for a module and for its own parameters."""
    tables = [
        module._backward_hooks,
        module._backward_pre_hooks,
        nn.modules.module._global_backward_hooks,
        nn.modules.module._global_backward_pre_hooks,
    ]
    for parameter in module.parameters(recurse=False):
        tables += [parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}]
    return [hook for table in tables for hook in table.values()]
