"""What the compiler and the hardware's makers promise, to hold a run's figures against."""

import json
import re
import resource
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..mesh import Mesh

PEAK_TFLOPS = {
    r"V100-SXM": {"fp16": 125},
    r"A100-SXM": {"fp16": 312, "bf16": 312},
    r"H100 80GB HBM3": {"fp16": 989, "bf16": 989},
}
"""NVIDIA's dense peaks, by a pattern for the device's name. Other forms of a chip have others."""


def known_peak(device_name: str, precision: str) -> float | None:
    peaks = (peaks for pattern, peaks in PEAK_TFLOPS.items() if re.search(pattern, device_name))
    return next(peaks, {}).get(precision)


def _resident_peak() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


_RESIDENT_AT_IMPORT = _resident_peak()
"""Python and torch, which no plan counts."""


class Plan:
    """A figure that nobody gave is None."""

    def __init__(self, mesh: Mesh, program: Path, settings: Mapping[str, Any]) -> None:
        self._device = device = mesh.device
        path = program / "manifest.json"
        manifest = json.loads(path.read_bytes()) if path.exists() else {}
        self.step_flops: int | None = manifest.get("model_flops")

        self.peak_tflops: float | None = settings["monitor"]["peak_tflops"]
        if self.peak_tflops is None and device.type == "cuda":
            name = torch.cuda.get_device_name(device)
            self.peak_tflops = known_peak(name, settings["train"]["precision"])

        self.planned_bytes: int | None = None
        if manifest.get("device") == device.type:
            stage = manifest["stages"][mesh["pp"].index]
            self.planned_bytes = stage["peak_bytes" if device.type == "cuda" else "resident_bytes"]

    def peak_bytes(self) -> int:
        """This rank's, since it started. Both sources are counters on the host."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return _resident_peak() - _RESIDENT_AT_IMPORT
