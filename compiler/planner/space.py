"""The layouts that agree with all that the user has set."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import nn

from shardwright.backends.launch import ranks_per_node
from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.config.keys import default_of
from shardwright.compiler.config.overrides import format_value
from shardwright.compiler.dsl.patterns import ModuleTree
from shardwright.compiler.machine import planned_device
from shardwright.compiler.planner.layout import AXES, KEYS, RECOMPUTES, Layout, Savings, Shape
from shardwright.compiler.strategy.files import read_files
from shardwright.compiler.strategy.resolve import merge_settings
from shardwright.compiler.strategy.settings import matches
from shardwright.compiler.strategy.zero import sort_shards
from shardwright.compiler.trace.experts import expert_modules
from shardwright.ir.strategy import ANY_CHUNKS, DEFAULT_CHUNKS, Mesh, Offload, Tier

_SCHEDULES = ("1f1b", "zero_bubble", "interleaved", "zbv")
"""Of layouts that are equally fast, the one listed first wins. That holds for every choice.
`gpipe` and the eager ones hold more for the same bubble: they are planned only if set."""
_INTERLEAVED_CHUNKS = (2, 3, 4)


class Space:
    def __init__(self, loaded: LoadedConfig, module: nn.Module) -> None:
        self.loaded, self._config = loaded, loaded.config
        files, tree = read_files(loaded.config), ModuleTree(module)
        whole_shards, partial_shards = sort_shards(files, tree)
        settings = merge_settings(loaded, files, whole_shards)
        self.kept: dict[str, Any] = {key: settings[key] for key in KEYS if settings.is_set(key)}
        # These statements need their axis. An override that took it away would silence them.
        self._splits = any(file.splits for file in files) or self.kept.get("parallel.sequence")
        self._shards_parts = bool(partial_shards)
        self._cuts = len(matches((cut for file in files for cut in file.cuts), tree))
        self._keeps_whole = settings["parallel.keep_whole"] is not None
        self._cps = self._choices("parallel.cp", [1] if self.fixes_mesh else self._contexts(module))
        self._experts = math.gcd(*(len(each.down_proj) for each in expert_modules(module))) or 1
        self.savings = cache(self._savings)

    @property
    def fixes_mesh(self) -> bool:
        return all(f"parallel.{axis}" in self.kept for axis in AXES)

    @property
    def devices(self) -> int:
        """Without `cluster.devices`, this machine's GPUs or else the ranks that are asked for."""
        cluster, asked = self._config.cluster, self._kept_ranks([*AXES, "cp"])
        gpus = torch.cuda.device_count() if planned_device(cluster) == "cuda" else 0
        return asked if self.fixes_mesh else max(asked, cluster.devices or gpus)

    def global_batch(self, ranks: int) -> int:
        """Layouts are compared on one batch. Left out, it is the largest of their defaults."""
        train = self._config.train
        if train.global_batch:
            return train.global_batch
        replicas = ranks // self._kept_ranks(["tp", "cp", *["pp"] * bool(train.accumulation_steps)])
        return max(1, replicas) * train.micro_batch * (train.accumulation_steps or 1)

    def widest_stage(self, ranks: int) -> int:
        """The most ranks that one stage can use."""
        tp = self.kept.get("parallel.tp", self._config.cluster.devices_per_node)
        return tp * max(self._cps) * self.kept.get("parallel.dp", self.global_batch(ranks))

    @property
    def may_offload(self) -> bool:
        """Only a host whose room is known is given anything to hold."""
        return self._config.memory.host_budget is not None

    @property
    def may_choose_layers(self) -> bool:
        """Whether `memory.recompute=auto` is open, and has a budget to meet."""
        return "memory.recompute" not in self.kept and bool(
            self._config.memory.budget or self._config.cluster.device_memory
        )

    def offloading(self, savings: Savings) -> list[Savings]:
        """The same with more on the host, the mildest first."""
        more = (replace(savings, offload=each) for each in self._offloads("cpu"))
        return [
            each for each in more if self.may_offload and each != savings and each.adds_to(savings)
        ]

    def shapes(self, ranks: int) -> Iterator[Shape]:
        batch, accumulation = self.global_batch(ranks), self._config.train.accumulation_steps
        for mesh in self._meshes(ranks):
            samples, remainder = divmod(batch, mesh.size("dp"))
            sequences = self._choices("parallel.sequence", [False, True][: mesh.size("tp")])
            sizes = self._choices("train.micro_batch", divisors(samples))
            pipelines = self._pipelines(mesh)
            for size, sequence, (schedule, chunks) in product(sizes, sequences, pipelines):
                if (
                    not remainder
                    and samples % size == 0
                    and accumulation in (None, samples // size)
                ):
                    split = sequence and mesh.size("tp") > 1
                    yield Shape(mesh, split, schedule, chunks, size, samples // size)

    def overrides(self, layout: Layout) -> list[str]:
        """What must follow the user's command for it to compile `layout`."""
        usual = {"parallel.chunks": DEFAULT_CHUNKS.get(layout.shape.schedule, 1)}
        usual |= {f"parallel.{axis}": 0 for axis in AXES}
        chosen = {
            key: value
            for key, value in layout.settings.items()
            if key not in self.kept and value != usual.get(key, default_of(key))
        }
        if not self._config.train.global_batch:
            chosen["train.global_batch"] = self.global_batch(layout.shape.mesh.world_size)
        if self._config.parallel.auto:
            chosen["parallel.auto"] = False
        return [f"{key}={_spelled(value)}" for key, value in chosen.items()]

    def _choices(self, key: str, free: Iterable[Any]) -> list[Any]:
        return [self.kept[key]] if key in self.kept else list(free)

    def _contexts(self, module: nn.Module) -> list[int]:
        """Below a model's width in positions, a layer's weights outweigh what cp could save."""
        length = self._config.train.seq_len
        width = max((min(p.shape[-2:]) for p in module.parameters() if p.ndim > 1), default=0)
        is_open = self._config.model.task != "custom"
        return [cp for cp in divisors(length) if cp == 1 or (is_open and length >= cp * width)]

    def _kept_ranks(self, axes: Iterable[str]) -> int:
        return math.prod(self.kept.get(f"parallel.{axis}", 1) for axis in axes)

    def _meshes(self, ranks: int) -> Iterator[Mesh]:
        group, node = self.kept.get("parallel.zero_group"), self._config.cluster.devices_per_node
        tps = [tp for tp in divisors(ranks) if tp <= node and (tp > 1 or not self._splits)]
        for cp, pp, tp in product(
            self._cps,
            self._choices("parallel.pp", divisors(ranks)),
            self._choices("parallel.tp", tps),
        ):
            dp, idle = divmod(ranks, tp * pp * cp)
            shards = dp * cp % (group or 1) == 0 and (dp * cp > 1 or not self._shards_parts)
            if not idle and dp in self._choices("parallel.dp", [dp] * shards):
                eps = self._choices("parallel.ep", divisors(self._experts))
                yield from (
                    Mesh.of(dp=dp, tp=tp, pp=pp, cp=cp, ep=ep) for ep in eps if dp % ep == 0
                )

    def _pipelines(self, mesh: Mesh) -> list[tuple[str, int]]:
        """Each schedule, with its chunks."""
        stages, kept = mesh.size("pp"), self.kept.get("parallel.chunks")
        schedules = _SCHEDULES if stages > 1 or (kept or 1) > 1 else _SCHEDULES[:1]
        stated = [(self._cuts + 1) // stages] if self._cuts >= stages else None
        found = []
        for schedule in self._choices("parallel.schedule", schedules):
            counts = [DEFAULT_CHUNKS.get(schedule, 1)]
            if schedule in ANY_CHUNKS:
                counts = stated or list(_INTERLEAVED_CHUNKS)
            is_kept = "parallel.schedule" in self.kept
            if kept and (schedule in ANY_CHUNKS or is_kept or kept in counts):
                found.append((schedule, kept))
            elif not kept:
                found += [(schedule, count) for count in counts]
        return [each for each in found if self._cuts in (0, stages * each[1] - 1)]

    def _savings(self, mesh: Mesh) -> list[Savings]:
        """The mildest first. They offload what the user's settings call for, and no more."""
        dp = mesh.data_ranks
        in_node = ranks_per_node(mesh, self._config.cluster.devices_per_node) // mesh.size("tp")
        least = 2 if self._keeps_whole else 1 if self.kept.get("parallel.zero_group") else 0
        stages = self._choices("parallel.zero", range(least, 4) if dp > 1 else [least])
        groups = [None, in_node] if 1 < in_node < dp and dp % in_node == 0 else [None]
        return [
            Savings(zero, group, recompute, offload)
            for offload in self._offloads("nvme" if self._config.memory.offload.path else "none")
            for recompute in self._choices("memory.recompute", RECOMPUTES)
            for zero in stages
            for group in self._choices("parallel.zero_group", groups if zero else [None])
        ]

    def _offloads(self, tier: Tier) -> list[Offload]:
        free = [Offload(), Offload(tier), Offload(activations=tier)]
        free += [Offload(tier, activations=tier), Offload(tier, tier), Offload(tier, tier, tier)]
        offloads = dict.fromkeys(
            Offload(**{k: self.kept.get(f"memory.offload.{k}", v) for k, v in vars(each).items()})
            for each in free
        )
        if self._config.memory.offload.path:  # A folder that nothing is written to is an error.
            return [each for each in offloads if "nvme" in vars(each).values()] or list(offloads)
        return list(offloads)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else format_value(value)


def freeing(loaded: LoadedConfig, module: nn.Module) -> list[str]:
    """The overrides that take the layout out of the YAML files, and keep its devices and batch."""
    config, space = loaded.config, Space(loaded, module)
    keys = (*KEYS, "train.accumulation_steps")
    overrides = [f"~{key}" for key in keys if loaded.source(key) == "file"]
    if overrides and not config.cluster.devices:
        overrides.append(f"cluster.devices={space.devices}")
    if overrides and not config.train.global_batch:
        overrides.append(f"train.global_batch={space.global_batch(space.devices)}")
    return overrides
