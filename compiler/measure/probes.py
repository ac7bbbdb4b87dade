"""Times what a step is made of, on all ranks at once, and solves the cost model for its speeds."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from shardwright.backends.runtime.kernels import add_outer
from shardwright.ir.strategy import DTYPES

_SAMPLES, _SAMPLE_SECONDS = 9, 0.03
_WIDTH = 1024


@dataclass(frozen=True)
class Probes:
    device: torch.device
    ranks_per_node: int

    @property
    def _elements(self) -> int:
        """Of a typical activation."""
        return 2**26 if self.device.type == "cuda" else 2**20

    def speeds(self) -> dict[str, float]:
        """By config key. A link that these ranks do not have is left out."""
        speeds = {
            f"{name}_tflops": self._matmul(dtype) / 1e12
            for name, dtype in DTYPES.items()
            if self._supports(dtype)
        }
        speeds["memory_gb_s"] = 10 * 4 * self._elements / self._streaming(self._elements) / 1e9
        speeds["operator_us"] = self._streaming(_WIDTH) / 4 * 1e6
        if self.ranks_per_node > 1:
            speeds |= self._link("intra_node", dist.new_subgroups(self.ranks_per_node)[0])
        if dist.get_world_size() > self.ranks_per_node:
            speeds |= self._link("inter_node", dist.group.WORLD)
        return speeds | self._host()

    def _supports(self, dtype: torch.dtype) -> bool:
        return (
            self.device.type == "cpu" or dtype != torch.bfloat16 or torch.cuda.is_bf16_supported()
        )

    def _matmul(self, dtype: torch.dtype) -> float:
        """A linear's three products, grown while they are quick: some CPUs emulate 16 bits."""
        size, largest = 128, math.isqrt(self._elements)
        while True:
            x, weight = torch.randn(2, size, size, device=self.device).to(dtype)
            grad = torch.zeros(size, size, device=self.device)

            def products(x: Any = x, weight: Any = weight, grad: Any = grad) -> None:
                add_outer(grad, F.linear(x, weight) @ weight, x)

            if size >= largest or self._once(products, 1) > _SAMPLE_SECONDS:
                return 3 * 2 * size**3 / self._seconds(products)
            size *= 2

    def _streaming(self, elements: int) -> float:
        """Four operators that between them read or write a tensor ten times."""
        x, y = torch.randn(2, elements // _WIDTH, _WIDTH, device=self.device)
        return self._seconds(lambda: F.gelu(F.layer_norm(x + y, (_WIDTH,))) * y)

    def _link(self, level: str, group: Any) -> dict[str, float]:
        ranks = dist.get_world_size(group)
        small, large = (torch.zeros(size, device=self.device) for size in (1, 2 * self._elements))
        latency = self._seconds(lambda: dist.all_reduce(small, group=group))
        seconds = self._seconds(lambda: dist.all_reduce(large, group=group))
        sent = 2 * large.nbytes * (1 - 1 / ranks)
        return {
            f"{level}_gb_s": sent / max(seconds - latency, seconds / 2) / 1e9,
            f"{level}_us": latency / (2 * math.ceil(math.log2(ranks))) * 1e6,
        }

    def _host(self) -> dict[str, float]:
        there = torch.zeros(2**24, device=self.device)
        here, other = torch.zeros(2, 2**24, pin_memory=self.device.type == "cuda")
        passed = 3 * here.nbytes * self.ranks_per_node
        return {
            "host_link_gb_s": here.nbytes / self._seconds(lambda: here.copy_(there)) / 1e9,
            "host_memory_gb_s": passed / self._seconds(lambda: here.add_(other)) / 1e9,
        }

    def _seconds(self, action: Callable[[], object]) -> float:
        self._once(action, 1)
        repeats = math.ceil(_SAMPLE_SECONDS / self._once(action, 1))
        return median(self._once(action, repeats) for _ in range(_SAMPLES))

    def _once(self, action: Callable[[], object], repeats: int) -> float:
        """The slowest rank's time for one call, so that all ranks decide alike."""
        self._slowest(0.0)
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return self._slowest(time.perf_counter() - start) / repeats

    def _slowest(self, seconds: float) -> float:
        shared = torch.tensor(seconds, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()
