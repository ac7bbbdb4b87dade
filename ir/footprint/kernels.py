"""What each operator allocates as it is emitted: its results, and scratch while it runs.

Scratch counts the tensors that the runtime's functions and PyTorch's composite operators make.
It leaves out the workspace inside a single kernel, and vectors with an entry for each token.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from shardwright.ir import aten, operators
from shardwright.ir.autocast import HALF
from shardwright.ir.footprint import attention, composite, context
from shardwright.ir.footprint.tensors import Storage, Tensor, borrowed, fresh
from shardwright.ir.graph import Op, Value
from shardwright.ir.strategy import DeviceKind
from shardwright.ir.types import Shard

TILE_ROWS, TILE_COLUMNS = 512, 2048
"""As in `runtime/kernels.py`, which widens 16-bit operands a tile at a time on the CPU."""

Tensors = Mapping[Value, Tensor]
Allocated = tuple[list[Tensor], int]
Kernel = Callable[[Op, Tensors, DeviceKind], Allocated]


def allocate(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """An operator's results, and the most bytes that it needs besides them."""
    if op.kind in KERNELS:
        return KERNELS[op.kind](op, tensors, device)
    if not operators.is_aten(op.kind):
        return _contiguous(op, tensors, device)
    if aten.may_alias(op.kind):
        return composite.run(op, tensors)
    if aten.is_pointwise(op.kind):
        return _pointwise(op, tensors, device)
    # Any other operator is called on contiguous operands.
    copies = sum(_copy_of(operand, tensors) for operand in op.operands)
    return [fresh(result) for result in op.results], copies


def _copy_of(value: Value, tensors: Tensors) -> int:
    return 0 if tensors[value].is_contiguous else value.type.nbytes


def _contiguous(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    return [fresh(result) for result in op.results], 0


def _pointwise(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """A result is laid out like the first operand that is not broadcast."""

    def like_operand(result: Value) -> Tensor:
        whole = (tensors[x] for x in op.operands if x.shape == result.shape)
        return fresh(result, next((x.order for x in whole if 0 not in x.strides), None))

    return [like_operand(result) for result in op.results], 0


def _composite(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    return composite.run(op, tensors)


def _leaf(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    return [borrowed(op.result)], 0


def _in_place(position: int) -> Kernel:
    return lambda op, tensors, device: ([tensors[op.args[position]]], 0)


def _to(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    kernel = _in_place(0) if op.args[0].dtype == op.result.dtype else _pointwise
    return kernel(op, tensors, device)


def _bitcast(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    x, result = tensors[op.args[0]], fresh(op.result)
    return [Tensor(result.shape, result.strides, x.storage) if x.is_contiguous else result], 0


def _chunk(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    x = tensors[op.args[0]]
    view = Tensor(op.result.shape, x.strides, x.storage)
    return [fresh(op.result) if operators.copies_chunk(op) and not view.is_contiguous else view], 0


def _add_squares(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    return [], _widened(op.args[0])


def _outer(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """Both operands are flattened to matrices."""
    scratch = sum(x.type.nbytes for x in op.operands[:2] if not tensors[x].merges(-1))
    if not op.results and device == "cpu" and op.operands[0].dtype in HALF:
        scratch += sum(_tile(x, min(x.shape[-1], TILE_COLUMNS)) for x in op.operands[:2])
    return [fresh(result) for result in op.results], scratch


def _tile(x: Value, columns: int) -> int:
    """The bytes of so many columns of a 16-bit tensor's first rows, in fp32."""
    return 4 * min(math.prod(x.shape[:-1]), TILE_ROWS) * columns


def _widened(x: Value) -> int:
    """The bytes of a tensor's fp32 copy, if it needs one."""
    return 4 * x.type.numel if x.dtype in HALF else 0


def _rms_norm(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    return _pointwise(op, tensors, device)[0], 2 * _widened(op.args[0])


def _scaled_rms_norm(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """In 16 bits it runs on an fp32 copy, beside which CUDA's kernel makes an fp32 result."""
    x = op.args[0]
    if device == "cpu":
        return _pointwise(op, tensors, device)[0], _widened(x)
    scratch = 2 * _widened(x) - x.type.nbytes if x.dtype in HALF else _copy_of(x, tensors)
    return [fresh(result) for result in op.results], scratch


def _scaled_rms_norm_backward(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """In 16 bits: dy, x and dx in fp32, of which only the last is left when it is cast."""
    x = op.args[1]
    scratch = 3 * _widened(x) - x.type.nbytes if x.dtype in HALF else 0
    return [fresh(result) for result in op.results], scratch


def _rotary_heads(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """Half of each head that it turns."""
    x, cos, _ = op.args
    turned = x.type.nbytes // x.shape[-1] * op.kwargs["heads"] * cos.shape[-1]
    return [fresh(op.result)], turned // 2


def _layer_norm(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """On CUDA a 16-bit norm runs in fp32. Its operand's copy is gone when the result is cast."""
    x = op.args[0]
    is_widened = device == "cuda" and x.dtype in HALF
    scratch = 2 * _widened(x) - x.type.nbytes if is_widened else 0
    return [fresh(result) for result in op.results], scratch


def _layer_norm_backward(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """In 16 bits: dy, x and dx in fp32, which the CPU makes a tile at a time."""
    (dy, x), results = op.args[:2], [fresh(result) for result in op.results]
    if x.dtype not in HALF:
        return results, 0
    if device == "cuda":
        return results, 3 * _widened(x) - x.type.nbytes
    return results, 3 * _tile(x, x.shape[-1]) + _copy_of(dy, tensors)


def _rows(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    dy = op.operands[0]
    return [fresh(result) for result in op.results], dy.type.nbytes + _widened(dy)


def _shard_of(op: Op, value: Value) -> Shard:
    shard = value.type.placement(op.args[1])
    assert isinstance(shard, Shard)
    return shard


def _is_rank_major(op: Op, value: Value) -> bool:
    """Whether the whole tensor is its shards end to end, as a collective has them."""
    shard = _shard_of(op, value)
    before = math.prod(value.shape[: shard.dim]) * shard.tiling.repeats
    return before == len(shard.tiling.widths) == 1


def _padded(op: Op, value: Value) -> int:
    """The bytes of all ranks' shards. A rank that would hold only padding is not counted."""
    shard = _shard_of(op, value)
    return value.type.nbytes * -(-shard.tiling.size // value.shape[shard.dim])


def _all_gather(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    shard = op.args[0]
    if _is_rank_major(op, shard):
        return [fresh(op.result, nbytes=_padded(op, shard))], _copy_of(shard, tensors)
    if operators.is_started(op):
        return [_staged(op.result, _padded(op, shard))], _copy_of(shard, tensors)
    return [fresh(op.result)], _padded(op, shard)


def _reduce_scatter(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    x, padded = op.args[0], _padded(op, op.result)
    is_ready = _is_rank_major(op, op.result) and tensors[x].is_contiguous
    staging = 0 if is_ready and padded == x.type.nbytes else padded
    if staging and operators.is_started(op):
        return [_staged(op.result, op.result.type.nbytes + staging)], 0
    return [fresh(op.result)], staging


class _Staging(Storage):
    """What a started collective holds, where its wait leaves only the result."""


def _staged(buffer: Value, nbytes: int) -> Tensor:
    return replace(fresh(buffer), storage=_Staging(nbytes))


def _wait(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    buffer = tensors[op.args[0]]
    return [fresh(op.result) if isinstance(buffer.storage, _Staging) else buffer], 0


_CONTIGUOUS = "sum mean cat stack softmax log_softmax _softmax_backward_data masked_fill cumsum"
_LIKE_OPERAND = "native_dropout rotary rotary_backward zeros_like ones_like full_like"

KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(operators.LEAVES, _leaf),
    **dict.fromkeys(operators.FREE, _in_place(0)),
    **dict.fromkeys(_CONTIGUOUS.split(), _contiguous),
    **dict.fromkeys(["rms_normalize", "rms_normalize_backward"], _rms_norm),
    **dict.fromkeys(_LIKE_OPERAND.split(), _pointwise),
    **dict.fromkeys(["matmul", "einsum"], _composite),
    **dict.fromkeys(["cross_entropy", "shard_cross_entropy"], _contiguous),
    **context.KERNELS,
    "add_squares": _add_squares,
    **{kind: _in_place(position) for kind, position in operators.OVERWRITES.items()},
    **dict.fromkeys(["accumulate_outer", "outer_sum", "accumulate_grouped"], _outer),
    **dict.fromkeys(["accumulate_rows", "lookup_backward"], _rows),
    **dict.fromkeys(["rotary_heads", "rotary_heads_backward"], _rotary_heads),
    "scaled_rms_norm": _scaled_rms_norm,
    "scaled_rms_norm_backward": _scaled_rms_norm_backward,
    "native_layer_norm": _layer_norm,
    "view_as_complex": _contiguous,  # emitted as a copy, which takes any strides
    "native_layer_norm_backward": _layer_norm_backward,
    "attention": attention.forward,
    "attention_backward": attention.backward,
    "to": _to,
    "bitcast": _bitcast,
    "take_chunk": _chunk,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "wait": _wait,
}
