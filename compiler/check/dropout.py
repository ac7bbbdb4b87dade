"""Switching dropout off beneath the code that calls it, however that code spells the call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

Kernels = Mapping[str, Callable[..., Any]]

IN_PROGRAM: Kernels = {
    "native_dropout": lambda x, p, train: (x.clone(), torch.ones_like(x, dtype=torch.bool)),
    "native_dropout_backward": lambda dy, mask, scale: dy.clone(),
}
# On the CPU, attention with dropout calls `dropout` too.
IN_MODEL: Kernels = {
    **IN_PROGRAM,
    **dict.fromkeys(
        ("dropout", "dropout_", "feature_dropout", "feature_dropout_"), lambda x, p, train: x
    ),
}


@contextmanager
def without_dropout(kernels: Kernels) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        for name, kernel in kernels.items():
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(name, kernel, key)
        yield
    finally:
        library._destroy()
