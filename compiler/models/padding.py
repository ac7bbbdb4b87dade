"""transformers' attention masks, for a padding mask whose values are not known while tracing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, bidirectional_mask_function

from shardwright.compiler.trace.tensor import Traced

_KINDS = ("sdpa", "eager")


@contextmanager
def unread_padding() -> Iterator[None]:
    """transformers would read the mask, to leave it out where nothing is padded."""
    for kind in _KINDS:
        ALL_MASK_ATTENTION_FUNCTIONS[kind] = partial(
            _mask, ALL_MASK_ATTENTION_FUNCTIONS[kind], kind
        )
    try:
        yield
    finally:
        for kind in _KINDS:
            del ALL_MASK_ATTENTION_FUNCTIONS[kind]  # Only the override goes.


def _mask(make: Callable[..., Tensor | None], kind: str, **options: Any) -> Tensor | None:
    padding = options.get("attention_mask")
    if not isinstance(padding, Traced) or not padding.node.meta["varies"]:
        return make(**options)
    if options.get("mask_function") is not bidirectional_mask_function:
        unskipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return make(**options | unskipped)
    # All queries see the same keys, so one row serves them.
    allowed = padding[:, None, None, :]
    if kind == "sdpa":
        return allowed
    zeros = torch.zeros(allowed.shape, dtype=options["dtype"], device=allowed.device)
    return zeros.masked_fill(~allowed, torch.finfo(zeros.dtype).min)
