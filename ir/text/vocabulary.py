"""The words that the printer and the parser share."""

import re
from dataclasses import fields
from functools import cache, lru_cache
from typing import Any, get_args, get_type_hints

import torch

from shardwright.ir.graph import DEVICE
from shardwright.ir.program import (
    BucketOp,
    FlatInstruction,
    Instruction,
    Message,
    Routine,
    SavedOp,
    Sweep,
)

_SHORT_DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
}
DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
} | _SHORT_DTYPES
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # The short name comes last and wins.

LITERALS = {"None": None, "True": True, "False": False}
OPERATOR_CONSTANTS = {**LITERALS, **DTYPES, DEVICE.value: DEVICE}
"""What a bare word means among an operator's arguments. Anywhere else it is a string."""

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_WORD_BOUNDARY = re.compile(r"(?<=.)(?=[A-Z])")
_RESERVED = {*LITERALS, "inf", "nan", "return"}


@lru_cache(maxsize=1024)
def spell(name: str) -> str:
    """`name`, in quotes if it would otherwise read as something else."""
    return name if _NAME.fullmatch(name) and name not in _RESERVED else repr(name)


# A record is a dataclass of a Program, written as a call: `run(forward, chunk=0, micro_batch=3)`.
# Its `body`, if it has one, follows in braces.

NAMED_BY_FIRST_FIELD = (BucketOp, SavedOp, Message)
"""`take_grads(head)` says as much as `bucket_op(take_grads, head)`."""


@cache
def field_types(record: type) -> dict[str, Any]:
    hints = get_type_hints(record)
    return {field.name: hints[field.name] for field in fields(record)}


def record_name(record: type) -> str:
    return _snake_case(record.__name__)


@cache
def _snake_case(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name).lower()


def _records() -> dict[str, tuple[type, tuple[str, ...]]]:
    table: dict[str, tuple[type, tuple[str, ...]]] = {}
    for record in (*get_args(Instruction | FlatInstruction), Routine, Sweep, Message):
        if record in NAMED_BY_FIRST_FIELD:
            choices = get_args(next(iter(field_types(record).values())))
            table |= {choice: (record, (choice,)) for choice in choices}
        else:
            table[record_name(record)] = (record, ())
    return table


RECORDS = _records()
"""A record's name to its class and the leading arguments that the name implies."""
