"""The private PyTorch names that the IR and the passes need. The tracer keeps its own beside it."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "selected_overload"]


def selected_overload(packet: Any, /, *args: Any, **kwargs: Any) -> str:
    """The name of the overload that calling `packet` with these arguments would run."""
    return torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)
