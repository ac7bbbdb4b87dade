"""One rank's part of a step, on its device."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from ..mesh import Mesh
from ..seeds import Seeds

ROWS = ("ids", "targets", "documents", "positions")
"""The fields of a causal language model's batch, which travel as one tensor."""


@dataclass(frozen=True)
class MicroBatch:
    """Named tensors: `batch["name"]` is any of them. One of `ROWS` that it lacks is None."""

    index: int
    ids: Tensor | None
    targets: Tensor | None
    """-100 where the loss does not count."""
    key: tuple[int, int, int]
    """The seed, the step, and this micro-batch's number among those of all ranks."""
    documents: Tensor | None = None
    """With `data.mask_documents`: which of its sample's documents each position is in, from 0."""
    positions: Tensor | None = None
    """With `data.mask_documents`: the place within that document."""
    others: Mapping[str, Tensor] = field(default_factory=dict)
    device: torch.device | None = None
    """Where the blocks run, if some fields stay on the host."""

    @classmethod
    def of(
        cls,
        fields: Mapping[str, Tensor],
        index: int,
        key: tuple[int, int, int],
        device: torch.device | None = None,
    ) -> Self:
        others = dict(fields)
        ids, targets, documents, positions = (others.pop(name, None) for name in ROWS)
        return cls(index, ids, targets, key, documents, positions, others, device)

    @property
    def fields(self) -> dict[str, Tensor]:
        rows = {name: row for name in ROWS if (row := getattr(self, name)) is not None}
        return {**rows, **self.others}

    def __getitem__(self, name: str) -> Tensor:
        return self.fields[name]

    def seeds(self, call: int) -> Seeds:
        return Seeds(self.device or next(iter(self.fields.values())).device, (*self.key, call))


Staged = Tensor | Mapping[str, Tensor]
"""A rank's part of a step, on the host: named tensors of [micro-batches, samples, ...], or the
first two or all of `ROWS` in one tensor of [fields, micro-batches, samples, seq_len]."""


class Batch:
    """Plain `tokens` of [micro-batches, samples, seq_len + 1] stand for ids and targets.

    `counted` is the number of unmasked targets on all data-parallel ranks, if any can be masked.
    The fields in `unread` are of no use to the blocks, and stay on the host.
    """

    def __init__(
        self,
        mesh: Mesh,
        tokens: Staged,
        *,
        seed: int,
        step: int,
        counted: float | None = None,
        unread: Container[str] = (),
    ) -> None:
        dp, device = mesh["dp"], mesh.device
        # The allocator for pinned memory reuses a block only once its copy has finished.
        if isinstance(tokens, Tensor):
            if tokens.ndim == 3:
                tokens = torch.stack([tokens[..., :-1], tokens[..., 1:]])
            fields = named(staged(tokens, device).to(device, non_blocking=True))
        else:
            fields = {
                name: staged(tensor, device, tensor.dtype).to(device, non_blocking=True)
                for name, tensor in tokens.items()
                if name not in unread
            }
            fields |= {name: tensor for name, tensor in tokens.items() if name in unread}
        first = next(iter(fields.values()))
        self._micro_batches = [
            MicroBatch.of(
                {name: tensor[index] for name, tensor in fields.items()},
                index,
                (seed, step, index * mesh.data.size + mesh.data.index),
                device,
            )
            for index in range(len(first))
        ]
        targets = fields.get("targets", first)
        self.tokens = dp.size * targets.numel() if counted is None else counted
        """What the step's loss is a mean over: all ranks' unmasked targets, or their weights."""
        self.loss_scale = 1 / (self.tokens or 1)  # With no target, the loss is 0 and not 0 / 0.

    def __getitem__(self, index: int) -> MicroBatch:
        return self._micro_batches[index]

    def __len__(self) -> int:
        return len(self._micro_batches)


def named(fields: Staged) -> Mapping[str, Tensor]:
    return dict(zip(ROWS, fields, strict=False)) if isinstance(fields, Tensor) else fields


def staged(tokens: Tensor, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Contiguous on the host, from where a GPU can fetch them while the host goes on."""
    pinned = device.type == "cuda"
    if pinned and tokens.dtype == dtype and tokens.is_contiguous() and tokens.is_pinned():
        return tokens
    return torch.empty(tokens.shape, dtype=dtype, pin_memory=pinned).copy_(tokens)


def stacked(
    samples: Sequence[Mapping[str, Tensor]], micro_batch: int, device: torch.device
) -> dict[str, Tensor]:
    """Samples of named tensors, staged in micro-batches."""
    rows = {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}
    return {n: staged(t.unflatten(0, (-1, micro_batch)), device, t.dtype) for n, t in rows.items()}
