"""Which parameters share a bucket, and at which ZeRO stage."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from shardwright.ir import paths
from shardwright.ir.dispatch import is_dealt_out
from shardwright.ir.graph import CONSTANTS, Call, Graph
from shardwright.ir.program import Bucket, Stage, has_gradients
from shardwright.passes.dataflow import shared_parameters
from shardwright.passes.expert_parallel.buckets import for_experts
from shardwright.passes.variants import unique_name

_WHOLE = 1
"""The highest stage at which weights and gradients stay whole."""


class _Kind(NamedTuple):
    """What the parameters of a bucket have in common."""

    zero: int = 0
    dtype: torch.dtype = torch.float32
    frozen: bool = False
    experts: bool = False

    @property
    def words(self) -> tuple[str, ...]:
        dtype = str(self.dtype).removeprefix("torch.")
        role, held = "frozen" if self.frozen else "trained", "experts" if self.experts else "dense"
        return f"zero{self.zero}", dtype, role, held


@dataclass(frozen=True)
class Packing:
    graph: Graph
    model: Bucket
    """The settings that all buckets have in common."""
    stages: Mapping[str, int]
    keep_whole: int | None

    def shared_buckets(self, stages: Sequence[Stage]) -> dict[Bucket, tuple[int, ...]]:
        """Buckets for the parameters that the same several calls use, and who holds each."""
        graph = self.graph
        stage_of = {chunk: index for index, stage in enumerate(stages) for chunk in stage.chunks}
        shared = shared_parameters(graph)
        users: dict[str, list[int]] = defaultdict(list)
        for index, call in enumerate(graph.calls):
            for name in filter(shared.__contains__, call.weights.values()):
                users[name].append(index)
        groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, calls in users.items():
            groups[tuple(calls)].append(name)
        taken = [CONSTANTS, *(call.name for call in graph.calls)]
        return {
            self._bucket(unique_name(names[0], taken), names, kind): tuple(
                sorted({stage_of[graph.calls[index].chunk] for index in indices})
            )
            for indices, group in groups.items()
            for kind, names in self._groups(group).items()
        }

    def stage_buckets(self, stage: Stage, shared: Sequence[Bucket]) -> tuple[Bucket, ...]:
        elsewhere = {name for bucket in shared for name in bucket.parameters}
        chunks = stage.chunks
        owned = [self._owned(call, elsewhere) for call in self.graph.calls if call.chunk in chunks]
        buffers = tuple(op.args[0] for op in self.graph.constants.ops if op.kind == "weight")
        others = [bucket for buckets in owned for bucket in buckets[1:]]
        return (
            *(buckets[0] for buckets in owned),
            *(bucket for bucket in others if not self._joins_pool(bucket)),
            *self._pools(filter(self._joins_pool, others), chunks[0]),
            *shared,
            *([Bucket(CONSTANTS, buffers)] if buffers else []),
        )

    def _joins_pool(self, bucket: Bucket) -> bool:
        """Vectors that move once in a step would each pay a collective's latency for a few kB."""
        types = (self.graph.parameters[name].type for name in bucket.parameters)
        return (
            self.graph.mesh.data_ranks > 1
            and has_gradients(self.graph, bucket)
            and not (bucket.transient_weights or bucket.transient_grads)
            and all(len(type.shape) < 2 for type in types)
        )

    def _pools(self, small: Iterable[Bucket], chunk: int) -> Iterator[Bucket]:
        """One for each ZeRO stage and dtype, named after the stage's first chunk."""
        groups: dict[tuple[int, torch.dtype], list[str]] = defaultdict(list)
        for bucket in small:
            dtype = self.graph.parameters[bucket.parameters[0]].type.dtype
            groups[bucket.zero, dtype] += bucket.parameters
        for (zero, dtype), names in groups.items():
            name = f"vectors/{chunk}/zero{zero}_{str(dtype).removeprefix('torch.')}"
            yield replace(self._bucket(name, names, _Kind(zero, dtype)), is_pool=True)

    def _owned(self, call: Call, elsewhere: set[str]) -> list[Bucket]:
        names = [name for name in call.weights.values() if name not in elsewhere]
        buffers = [name for name in names if self.graph.parameters[name].role == "buffer"]
        groups = self._groups([name for name in names if name not in buffers])
        (usual, first), *others = groups.items() or [(_Kind(), [])]
        buckets = [self._bucket(call.name, [*first, *buffers], usual)]
        for kind, rest in others:
            label = "_".join(word for word in kind.words if word not in usual.words)
            bucket = self._bucket(f"{call.name}/{label}", rest, kind)
            buckets.append(replace(bucket, beside=call.name))
        return buckets

    def _bucket(self, name: str, parameters: Sequence[str], kind: _Kind) -> Bucket:
        model = self._model(experts=kind.experts)
        model = replace(model, optimizer="none", reduce="fp32") if kind.frozen else model
        group = model.group if kind.zero else None
        return replace(model, name=name, parameters=tuple(parameters), zero=kind.zero, group=group)

    def _model(self, *, experts: bool) -> Bucket:
        return for_experts(self.model, self.graph.mesh) if experts else self.model

    def _groups(self, names: Sequence[str]) -> dict[_Kind, list[str]]:
        """Parameters by kind: the highest stage first, then the dense, the narrow and the trained.

        A vector beside a matrix travels in its message at no cost. Vectors alone would need
        messages of their own for every micro-batch, so they stay whole unless they are named.
        """
        types = {name: self.graph.parameters[name].type for name in names}
        kinds = {name: self._kind(name) for name in names}
        with_matrices = {kinds[name] for name, type in types.items() if len(type.shape) >= 2}
        around_matrices = {
            prefix
            for name, type in types.items()
            if len(type.shape) >= 2
            for prefix in paths.prefixes(name)
        }
        groups: dict[_Kind, list[str]] = defaultdict(list)
        for name, kind in kinds.items():
            if self.keep_whole is None:
                stated = stated_module(name, self.stages)
                is_singled_out = stated is not None and stated not in around_matrices
                is_small = kind not in with_matrices and not is_singled_out
            else:
                is_small = types[name].numel <= self.keep_whole
            zero = min(kind.zero, _WHOLE) if is_small else kind.zero
            if kind.frozen and not replace(self.model, zero=zero).transient_weights:
                zero = 0  # Weights that stay whole and never change need no gather.
            groups[kind._replace(zero=zero)].append(name)
        order = sorted(groups, key=lambda k: (-k.zero, k.experts, k.dtype.itemsize, k.frozen))
        return {kind: groups[kind] for kind in order}

    def _kind(self, name: str) -> _Kind:
        parameter = self.graph.parameters[name]
        experts = is_dealt_out(parameter.type)
        zero = self._stage(name, self._model(experts=experts))
        return _Kind(zero, parameter.type.dtype, parameter.role == "frozen", experts)

    def _stage(self, parameter: str, model: Bucket) -> int:
        if (model.group or model.holders(self.graph.mesh)) == 1:
            return 0
        stated = stated_module(parameter, self.stages)
        return self.model.zero if stated is None else self.stages[stated]


def stated_module(path: str, stages: Mapping[str, int]) -> str | None:
    """The deepest module in `stages` that holds a parameter or a module."""
    around = [prefix for prefix in paths.prefixes(path) if prefix in stages] if stages else []
    return around[-1] if around else None
