"""Naming every value of a block, in the model's own words where it has some."""

from collections import Counter

from shardwright.ir import operators, paths
from shardwright.ir.graph import Op, Region, Value

_RESULTS = {
    "native_layer_norm": ("normed", "mean", "rstd"),
    "rms_normalize": ("normed", "rstd"),
    "native_dropout": ("dropped", "mask"),
    "attention": ("attended", "stats"),
    "cross_entropy": ("loss", "log_probs"),
    "linear": ("projected",),
    **dict.fromkeys(("split_with_sizes", "unbind", "slice", "select"), ("piece",)),
    "lookup": ("embedded",),
    "matmul": ("product",),
    "einsum": ("product",),
    "mul": ("product",),
    "add": ("total",),
    "sum": ("total",),
    "softmax": ("weights",),
    **dict.fromkeys(("gelu", "silu", "relu", "function"), ("activated",)),
}
_SHORT = 6
"""A module's name goes in front of a result's only if it has no more letters than this."""
_SAME_THING = frozenset(
    {"reshape", "transpose", "permute", "unsqueeze", "expand", "to", "detach", "rotary", "watch"}
)


def name_values(body: Region) -> None:
    """A variable's name is kept where it means one value. Others are named after their modules."""
    users = body.users()
    counts = Counter(value.name for value in body.defined())
    for value in body.inputs:
        value.name = value.name or "x"
    for op in body.ops:
        for position, value in enumerate(op.results):
            if op.kind in operators.LEAVES:
                value.name = paths.leaf(op.args[0])
            elif (
                value in body.outputs
                and len(body.inputs) == len(body.outputs)
                and counts[value.name] != 1
            ):
                value.name = body.inputs[body.outputs.index(value)].name
            elif not value.name or counts[value.name] > 1:
                value.name = _name(value, op, position, users[value])


def _name(value: Value, op: Op, position: int, users: list[Op]) -> str:
    module = op.origin.module
    left = [
        prefix
        for prefix in paths.prefixes(module)
        if users and not any(paths.is_within(user.origin.module, prefix) for user in users)
    ]
    if left and (word := _word(left[0])):
        return f"{word}_out"
    words = _RESULTS.get(op.kind, ())
    if len(words) > 1:
        owner = _word(module)
        return f"{owner}_{words[position]}" if 0 < len(owner) <= _SHORT else words[position]
    if value.name:
        return value.name
    if op.kind in _SAME_THING or (op.kind == "add" and op.operands[0].type == value.type):
        return op.operands[0].name
    return words[0] if words else op.kind.strip("_")


def _word(module: str) -> str:
    """The last component of a path that is a name, with the indices after it."""
    words: list[str] = []
    for part in reversed(module.lstrip("/").split(".")):
        if part != "#":
            words.insert(0, part)
        if part[:1].isalpha() or part.startswith("_"):
            return "_".join(words)
    return ""
