"""Times the runtime's own kernels and collectives, and solves the cost model for its speeds."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardwright.backends.runtime import attention, collectives, kernels, matmul
from shardwright.backends.runtime.threads import waiting_their_turn
from shardwright.backends.runtime.updates import Step, update
from shardwright.compiler.measure.clock import SAMPLE_SECONDS, Action, Clock
from shardwright.ir.strategy import DTYPES, Precision

_ADAM = {"name": "adamw", "betas": (0.9, 0.95), "eps": 1e-8}
_HEAD, _SMALL, _PRODUCTS_BETWEEN = 64, 1024, 4


class Sizes(NamedTuple):
    """Of the models that such a device trains, in elements."""

    tokens: int
    width: int
    length: int
    bucket: int
    pool: int
    """More than any cache holds."""


_SIZES = {"cpu": Sizes(512, 512, 256, 2**21, 2**24), "cuda": Sizes(8192, 8192, 2048, 2**26, 2**28)}


class Probe(NamedTuple):
    action: Action
    flops: float = 0.0
    nbytes: float = 0.0


def start_probes(clock: Clock, ranks_per_node: int) -> "Probes":
    """Joins the ranks as a run does, since how gloo's threads start sets a collective's latency."""
    on_cpu = clock.device.type == "cpu"
    with waiting_their_turn() if on_cpu else nullcontext():
        dist.init_process_group("gloo" if on_cpu else "nccl")
        return Probes(clock, ranks_per_node)


class Probes:
    def __init__(self, clock: Clock, ranks_per_node: int) -> None:
        self._clock, self._device, self._ranks_per_node = clock, clock.device, ranks_per_node
        self._sizes = _SIZES[clock.device.type]
        self._weights, self._grads = self._random(self._sizes.pool), self._zeros(self._sizes.pool)
        self._groups: dict[str, Any] = {}
        if ranks_per_node > 1:
            self._groups["intra_node"] = dist.new_subgroups(ranks_per_node)[0]
        if dist.get_world_size() > ranks_per_node:
            self._groups["inter_node"] = dist.group.WORLD

    def speeds(self) -> dict[str, float]:
        """By config key. A link that these ranks do not have is left out."""
        probes = self._arithmetic() | self._onednn() | self._memory() | self._overheads()
        seconds = self._clock.medians({name: probe.action for name, probe in probes.items()})
        speeds = self._solve_arithmetic(probes, seconds)
        speeds["operator_us"] = max(0.0, seconds["operators"] - seconds["product"]) / 6 * 1e6
        for name in ("memory", "allocation", "host_link", "host_memory"):
            if name in probes:
                speeds[f"{name}_gb_s"] = probes[name].nbytes / seconds[name] / 1e9
        if "linear" in probes:
            speeds["onednn_linear_speedup"] = seconds["linear"] / seconds["onednn linear"]
        for level, group in self._groups.items():
            large, small = probes[level].nbytes, probes[f"{level} latency"].nbytes
            short = seconds[f"{level} latency"] - 3 * _PRODUCTS_BETWEEN * seconds["product"]
            per_byte = max(seconds[level] - short, seconds[level] / 2) / (large - small)
            hops = 4 * math.ceil(math.log2(group.size()))
            speeds[f"{level}_gb_s"] = 1 / per_byte / 1e9
            speeds[f"{level}_us"] = max(0.0, short - per_byte * small) / hops * 1e6
        return speeds

    def _solve_arithmetic(
        self, probes: Mapping[str, Probe], seconds: Mapping[str, float]
    ) -> dict[str, float]:
        """Two shapes of product tell the time of a FLOP from that of an operand's byte."""
        per_byte = 0.0
        if thin := probes.get("thin"):
            wide = probes["fp32"]
            excess = seconds["thin"] / thin.flops - seconds["fp32"] / wide.flops
            per_byte = max(0.0, excess / (thin.nbytes / thin.flops - wide.nbytes / wide.flops))

        def tflops(name: str) -> float:
            computing = max(seconds[name] - per_byte * probes[name].nbytes, seconds[name] / 2)
            return probes[name].flops / computing / 1e12

        speeds = {f"{name}_tflops": tflops(name) for name in DTYPES if name in probes}
        speeds["attention_share"] = tflops("attention") / tflops(self._attention_precision)
        return speeds | ({"packing_gb_s": 1 / per_byte / 1e9} if per_byte else {})

    @property
    def _attention_precision(self) -> Precision:
        return "fp16" if self._device.type == "cuda" else "fp32"

    def _arithmetic(self) -> dict[str, Probe]:
        sizes, on_cpu = self._sizes, self._device.type == "cpu"
        probes: dict[str, Probe] = {
            name: self._quick_linear(dtype)
            for name, dtype in DTYPES.items()
            if on_cpu or dtype != torch.bfloat16 or torch.cuda.is_bf16_supported()
        }
        if on_cpu:
            probes["thin"] = self._linear(sizes.tokens // 8, sizes.width, torch.float32)
        return probes | {"attention": self._attention(DTYPES[self._attention_precision])}

    def _quick_linear(self, dtype: torch.dtype) -> Probe:
        """At full size, unless this CPU emulates the dtype and would take minutes."""
        for shrink in (4, 2, 1):
            probe = self._linear(self._sizes.tokens // shrink, self._sizes.width // shrink, dtype)
            probe.action()
            if dtype != torch.float32 and self._clock.once(probe.action) > SAMPLE_SECONDS:
                break
        return probe

    def _linear(self, tokens: int, width: int, dtype: torch.dtype) -> Probe:
        """A linear's three products."""
        x, shape = self._random(tokens, width).to(dtype), (2 * width, width)
        weights, grads = _cold(self._weights.to(dtype), *shape), _cold(self._grads, *shape)

        def products() -> None:
            y = F.linear(x, next(weights))
            kernels.add_outer(next(grads), y, y @ next(weights))

        nbytes = 9 * x.nbytes + math.prod(shape) * 2 * (dtype.itemsize + 4)
        return Probe(products, 3 * 2 * tokens * math.prod(shape), nbytes)

    def _onednn(self) -> dict[str, Probe]:
        """Both kernels of the products that `backend.matmul=auto` moves on this CPU."""
        if self._device.type != "cpu" or not matmul.PREFERS_ONEDNN:
            return {}
        tokens, width, *_ = self._sizes
        x, dy = self._random(tokens, width), self._random(tokens, 2 * width)
        weights = _cold(self._weights, 2 * width, width)

        def both_ways(linear: Any) -> None:
            linear(x, next(weights))
            linear(dy, next(weights).T)

        return {
            "linear": Probe(partial(both_ways, F.linear)),
            "onednn linear": Probe(partial(both_ways, matmul.linear)),
        }

    def _attention(self, dtype: torch.dtype) -> Probe:
        tokens, width, length, *_ = self._sizes
        shape = 4, tokens // length, length, width // _HEAD, _HEAD
        q, k, v, dy = self._random(*shape).to(dtype).transpose(2, 3)
        options: dict[str, Any] = {"scale": _HEAD**-0.5, "causal": True}

        def attend() -> None:
            out, stats = attention.forward(q, k, v, **options)
            attention.backward(dy, q, k, v, None, out, stats, **options)

        return Probe(attend, 7 * q.numel() * length)

    def _memory(self) -> dict[str, Probe]:
        pool, on_cpu = self._sizes.pool, self._device.type == "cpu"
        state = [
            [tensor] for tensor in (self._zeros(pool), self._random(pool), *self._zeros(2, pool))
        ]
        step = Step(1e-3, self._zeros() + 1, None, self._zeros())
        here, other = torch.zeros(2, _SIZES["cpu"].pool, pin_memory=not on_cpu)
        there = self._weights[: len(here)]
        probes = {
            "memory": Probe(lambda: update(_ADAM, step, (1.0, 0.0), state), nbytes=7 * 4 * pool),
            "host_link": Probe(lambda: here.copy_(there), nbytes=here.nbytes),
            "host_memory": Probe(
                lambda: here.add_(other), nbytes=3 * here.nbytes * self._ranks_per_node
            ),
        }
        if on_cpu:
            probes["allocation"] = Probe(lambda: self._zeros(pool), nbytes=4 * pool)
        return probes

    def _overheads(self) -> dict[str, Probe]:
        """Small things are timed between products, as in a step, where they meet cold caches,
        sleeping threads and a rank that is late. On a GPU the products hide no launch."""
        tokens, width = (64, self._sizes.width) if self._device.type == "cpu" else (8, 8)
        x, message = self._random(tokens, width), self._zeros(tokens, width)
        weights = _cold(self._weights[: 64 * width**2], width, width)
        small, scale = self._random(2, 1, _SMALL)

        def products(count: int) -> None:
            for _ in range(count):
                F.linear(x, next(weights))

        def operators() -> None:
            products(1)
            normed, rstd = kernels.rms_normalize(small + scale, 1e-5)
            kernels.rms_normalize_backward(F.silu(normed * scale) * scale, normed, rstd)

        probes = {"product": Probe(partial(products, 1)), "operators": Probe(operators)}
        for level, group in self._groups.items():
            buckets = _cold(self._zeros(self._sizes.pool), self._sizes.bucket)
            probes[level] = _collectives(group, buckets, lambda: None)
            between = partial(products, _PRODUCTS_BETWEEN)
            probes[f"{level} latency"] = _collectives(group, cycle([message.flatten()]), between)
        return probes

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._device)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self._device)


def _collectives(group: Any, tensors: Iterator[Tensor], before_each: Action) -> Probe:
    """An all-reduce, then its two halves as the runtime makes them: four trips round the ring."""
    ranks, rank = group.size(), group.rank()
    length = len(first := next(tensors)) // ranks * ranks

    def trips() -> None:
        summed, scattered, gathered = (next(tensors)[:length] for _ in range(3))
        before_each()
        dist.all_reduce(summed, group=group)
        before_each()
        collectives.reduce_scatter(scattered.chunk(ranks)[rank], scattered, group)
        before_each()
        collectives.all_gather(gathered, gathered.chunk(ranks)[rank], group)

    return Probe(trips, nbytes=4 * first.nbytes * (1 - 1 / ranks))


def _cold(pool: Tensor, *shape: int) -> Iterator[Tensor]:
    """Pieces of `pool` in turn, so that each has left the cache when it comes round again."""
    size = math.prod(shape)
    return cycle(pool[: len(pool) // size * size].view(-1, *shape).unbind())
