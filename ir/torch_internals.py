"""The private PyTorch name that the passes need. The tracer keeps its own beside it."""

from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]
