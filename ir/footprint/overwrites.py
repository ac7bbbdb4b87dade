"""Which operators write their result over an operand, because nothing else can read that."""

from collections import Counter
from collections.abc import Sequence

from shardwright.ir.chunks import loop_in
from shardwright.ir.graph import Op, Region, Value

METHODS = frozenset(
    {"add", "sub", "mul", "div", "neg", "exp", "log", "tanh", "sigmoid", "relu", "sqrt", "rsqrt"}
    | {"erf", "silu", "gelu"}
)
"""ATen has each with an underscore as well."""
GRADIENTS = frozenset(
    {"gelu_backward", "silu_backward", "tanh_backward", "sigmoid_backward", "threshold_backward"}
)
"""ATen has each with a `grad_input` to write to."""
LOSSES = frozenset({"cross_entropy", "shard_cross_entropy"})
KERNELS = LOSSES | {"rotary_heads", "rotary_heads_backward"}
"""The runtime's take `inplace`."""

_OVERWRITE = METHODS | GRADIENTS | KERNELS
_COMMUTATIVE = frozenset({"add", "mul"})
_ALLOCATE = (_OVERWRITE - LOSSES) | {
    *("linear", "matmul", "lookup", "cat", "all_reduce", "gated", "gated_backward"),
    *("scaled_rms_norm", "scaled_rms_norm_backward", "rms_normalize_backward"),
    *("native_layer_norm", "native_layer_norm_backward", "native_dropout"),
    *("native_dropout_backward", "grouped_linear", "combine_rows", "combine_rows_backward"),
}
"""The first result of each has memory of its own, or that of an operand which had."""
_PASS_ON = frozenset({"reshape", "transpose", "permute", "unsqueeze", "to", "wait"})
"""Each gives a copy, or a view in which no two elements share their place."""


def overwritten(regions: Sequence[Region]) -> dict[Op, int]:
    """Operators, each with the position of the argument that its last result takes the place of.

    That argument is read only here, and so is every view on the way from its allocation. The order
    in which statements are written out therefore cannot matter.
    """
    uses = Counter(value for region in regions for value in region.used())
    found = {}
    for region in regions:
        looped = set(loop.ops) if (loop := loop_in(region)) else set()
        # An operator in a loop would overwrite a value from outside it at every turn.
        private: set[tuple[Value, bool]] = set()
        for op in region.ops:
            given = [
                position
                for position, arg in enumerate(op.args[: 1 + (op.kind in _COMMUTATIVE)])
                if isinstance(arg, Value) and (arg, op in looped) in private
            ]
            if op.kind in _OVERWRITE:
                fitting = (at for at in given if _is_alike(op.args[at], op.results[-1]))
                if (position := next(fitting, None)) is not None and _can_swap(op, position):
                    found[op] = position
            if (op.kind in _ALLOCATE or (op.kind in _PASS_ON and given)) and _is_spare(op, uses):
                private.add((op.results[0], op in looped))
    return found


def _is_spare(op: Op, uses: Counter[Value]) -> bool:
    """A value without dimensions may be a Python number."""
    value = op.results[0]
    return uses[value] == 1 and value.ndim > 0 and value.dtype.is_floating_point


def _is_alike(operand: Value, result: Value) -> bool:
    return (operand.shape, operand.dtype) == (result.shape, result.dtype)


def _can_swap(op: Op, position: int) -> bool:
    """An `alpha` belongs to the second operand."""
    return position == 0 or (len(op.args) == 2 and not op.kwargs)
