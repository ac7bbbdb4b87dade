"""Operations in flight: results arrive in `wait`, and until then their memory is off limits."""

import torch

from tests.support.strict.operation import Violation

# For each dtype that both NCCL and gloo can reduce: the integer dtype of its width, and the bits
# that fill an output until its result arrives. The NaNs are signalling ones, which any arithmetic
# turns into quiet ones, so that even `output += 1` changes the bits.
POISON = {
    torch.float64: (torch.int64, 0x7FF4_0000_0000_0000),
    torch.float32: (torch.int32, 0x7FA0_0000),
    torch.float16: (torch.int16, 0x7D00),
    torch.bfloat16: (torch.int16, 0x7FA0),
    torch.int64: (torch.int64, -0x5A5A_5A5A_5A5A_5A5A),
    torch.int32: (torch.int32, -0x5A5A_5A5A),
    torch.uint8: (torch.uint8, 0xA5),
}


def bits(tensor):
    return tensor.detach().view(POISON[tensor.dtype][0])


def overlap(a, b):
    """Whether two contiguous tensors share memory."""
    start = max(a.data_ptr(), b.data_ptr())
    return start < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)


class Work:
    """Stands for NCCL's handle, with the results already computed and held back."""

    def __init__(self, operation, inputs, outputs, results, in_flight):
        self.operation = operation
        self.inputs = inputs
        self.outputs = outputs
        self._results = results
        self._in_flight = in_flight

        # An in-place all-gather only reads its input slice, so the program may read it too.
        spared = [(t, t.detach().clone()) for t in inputs if not any(t is o for o in outputs)]
        for output in outputs:
            bits(output).fill_(POISON[output.dtype][1])
        if operation.kind == "all_gather":
            for tensor, values in spared:
                tensor.detach().copy_(values)
        self._snapshots = [(t, t.data_ptr(), bits(t).clone()) for t in (*inputs, *outputs)]
        in_flight.append(self)

    def wait(self):
        if self not in self._in_flight:
            raise Violation(f"second wait for {self.operation}")
        self._in_flight.remove(self)
        for tensor, address, snapshot in self._snapshots:
            if tensor.untyped_storage().nbytes() < tensor.nbytes or tensor.data_ptr() != address:
                raise Violation(f"a storage was freed or replaced during {self.operation}")
            if not torch.equal(bits(tensor), snapshot):
                raise Violation(f"a tensor was written during {self.operation}")
        for output, result in zip(self.outputs, self._results, strict=True):
            output.detach().copy_(result)
        self.inputs = self.outputs = self._results = self._snapshots = ()
        return True

    def is_completed(self):
        raise Violation(f"polled {self.operation}; wait instead, as ranks may see it differ")
