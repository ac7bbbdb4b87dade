"""What the ranks of the GPU tests run. `kind` is "cuda", or "cpu" in a rehearsal."""

import gc
import runpy
import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import torch

from tests.gpu import transports
from tests.support.live_bytes import LiveBytes
from tests.support.ranks import enter_program
from tests.support.stepping import Program, alone_in_a_job

SYNC_WARNING = "called a synchronizing CUDA operation"


def train(out, argv, transport, kind):
    """Run train.py. Returns the reason for each host sync inside a step, or else its stack."""
    device, syncs = transports.use(transport, kind), set()
    enter_program(out)
    if transport != transports.OWN:
        import_module("runtime.launch").choose_device = lambda requested: device
    if transport != transports.SHARED_GLOO:  # which passes everything through the host
        packages = ["stages", *["evaluation"] * (out / "evaluation").exists()]
        for stage in {stage for name in packages for stage in import_module(name).STAGES}:
            stage.step = _noting_syncs(syncs, kind)(stage.step)
    sys.argv = [str(out / "train.py"), "--device", kind, *argv]
    runpy.run_path(sys.argv[0], run_name="__main__")
    return syncs


@contextmanager
def _noting_syncs(syncs, kind):
    """torch's switch holds for all threads, but it warns in the thread that waits."""

    def note(message, *_):
        if SYNC_WARNING in str(message):
            reason = import_module("runtime.syncs").current_sync()
            syncs.add(reason or "".join(traceback.format_stack(limit=6)[:-1]))

    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("always")
        warnings.showwarning = note
        if kind == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            for name in ("item", "tolist"):
                stack.enter_context(patch.object(torch.Tensor, name, _warning_first(name)))
            stack.enter_context(patch.object(torch.Tensor, "cpu", _host_copy))
        yield


def _warning_first(name):
    method = getattr(torch.Tensor, name)

    def read(tensor):
        if not hasattr(tensor, "is_host_copy"):
            warnings.warn(SYNC_WARNING, stacklevel=2)
        return method(tensor)

    return read


def _host_copy(tensor):
    """Making the copy waits for the device, and reading it does not."""
    warnings.warn(SYNC_WARNING, stacklevel=2)
    copy = tensor.clone()
    copy.is_host_copy = True
    return copy


def peak_bytes(out, kind):
    """The most bytes in a step of rank 0, whose peers are not there, and the plan's figure."""
    enter_program(out)
    program, device = Program(out), transports.use(transports.OWN, kind)
    if kind == "cpu":  # That plan is for gloo's collectives.
        torch.distributed.get_backend = lambda group=None: "gloo"
    meter = _Allocator(device) if kind == "cuda" else LiveBytes()
    with alone_in_a_job(0, program.world_size), torch.no_grad(), meter:
        program.build(device)
        for step in (1, 2):
            meter.reset_peak()
            program.stage.step(program.batch(step))
        return meter.peak, program.plan["peak_bytes"]


class _Allocator:
    """The bytes asked of torch's CUDA allocator, less the workspaces that cuBLAS keeps in it."""

    def __init__(self, device):
        self._device = device

    def __enter__(self):
        x = torch.ones(64, 64, device=self._device)
        x @ x, torch.nn.functional.linear(x, x, x[0])
        del x
        gc.collect()
        self._workspaces = self._requested("current")

    def __exit__(self, *_):
        pass

    def reset_peak(self):
        torch.cuda.reset_peak_memory_stats(self._device)

    @property
    def peak(self):
        torch.cuda.synchronize(self._device)
        return self._requested("peak") - self._workspaces

    def _requested(self, figure):
        return torch.cuda.memory_stats(self._device)[f"requested_bytes.all.{figure}"]
