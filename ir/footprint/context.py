"""The memory of the functions in `runtime/zigzag.py` and `runtime/ring.py`."""

from collections.abc import Mapping

from shardwright.ir.autocast import HALF
from shardwright.ir.context import parcel_bytes
from shardwright.ir.footprint import attention
from shardwright.ir.footprint.tensors import Tensor, fresh
from shardwright.ir.graph import Op, Value
from shardwright.ir.strategy import DeviceKind

Tensors = Mapping[Value, Tensor]
Allocated = tuple[list[Tensor], int]


def _staged(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """Beside the result lies a buffer with a part for each rank."""
    order = attention.SEQUENCE_FIRST if op.kind in ("to_heads", "to_positions") else None
    return [fresh(op.result, order)], max(op.args[0].type.nbytes, op.result.type.nbytes)


def _ring(op: Op, tensors: Tensors, device: DeviceKind) -> Allocated:
    """Two parcels, a later turn's results and, in 16 bits, the first result's sum in fp32."""
    is_forward = op.kind == "ring_attention"
    kernel = attention.forward if is_forward else attention.backward
    results, scratch = kernel(op, tensors, device)
    first, *others = (result.type.nbytes for result in op.results)
    turn = first if is_forward else first + sum(others)
    widening = first if op.results[0].dtype in HALF else 0
    return results, scratch + 2 * sum(parcel_bytes(op)) + turn + widening


KERNELS = {
    **dict.fromkeys(["gather_positions", "scatter_positions", "to_heads", "to_positions"], _staged),
    **dict.fromkeys(["ring_attention", "ring_attention_backward"], _ring),
}
