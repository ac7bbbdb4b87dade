"""The tasks of encoders, and of encoders with a decoder. `runtime/data/makers.py` fills them."""

from collections.abc import Mapping
from typing import Any

import torch

from shardwright.backends.runtime.data.makers import decoder_length
from shardwright.compiler.task.tokens import TokenTask
from shardwright.ir.types import TensorType


def masked_lm(settings: Mapping[str, Any]) -> TokenTask:
    row = TensorType((settings["train"]["seq_len"],), torch.int64)
    inputs = {"ids": row, "attention_mask": row}
    return TokenTask({**inputs, "targets": row}, inputs=tuple(inputs))


def seq2seq(settings: Mapping[str, Any]) -> TokenTask:
    """The decoder needs no mask: its padding comes last, and it is causal."""
    row = TensorType((settings["train"]["seq_len"],), torch.int64)
    answer = TensorType((decoder_length(settings["train"]),), torch.int64)
    inputs = {"ids": row, "attention_mask": row, "decoder_ids": answer}
    return TokenTask({**inputs, "targets": answer}, inputs=tuple(inputs))
