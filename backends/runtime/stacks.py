"""Matrices that a model keeps in one stack, and a file keeps apart: one for each expert.

The key `experts.*.w1+experts.*.w3` stands for the tensor whose item `i` is the rows of
`experts.i.w1` followed by those of `experts.i.w3`.
"""

from collections.abc import Callable, Container, Iterable
from itertools import count, takewhile

import torch

Box = tuple[slice, ...]
_ANY, _AND = ".*.", "+"


def stack_key(keys: Iterable[str]) -> str:
    """From the keys of one expert's matrices, in order. The last number in each is the expert's."""

    def pattern(key: str) -> str:
        words = key.split(".")
        last = max(place for place, word in enumerate(words) if word.isdigit())
        return ".".join([*words[:last], "*", *words[last + 1 :]])

    return _AND.join(dict.fromkeys(map(pattern, keys)))


def stacked_keys(key: str, stored: Container[str]) -> list[list[str]]:
    """The keys of each item, as far as all of them are stored. Nothing if `key` is no stack's."""
    if _ANY not in key:
        return []
    items = (key.replace(_ANY, f".{number}.").split(_AND) for number in count())
    return list(takewhile(lambda item: all(part in stored for part in item), items))


def stacked_shape(item_shapes: list[list[tuple[int, ...]]]) -> tuple[int, ...] | None:
    """None if the parts do not fit together."""
    first = item_shapes[0]
    if any(item != first for item in item_shapes) or len({shape[1:] for shape in first}) > 1:
        return None
    return len(item_shapes), sum(shape[0] for shape in first), *first[0][1:]


def read_stacked(
    items: list[list[str]],
    box: Box,
    lengths: list[int],
    read: Callable[[str, Box], torch.Tensor],
) -> torch.Tensor:
    """A box of the stack. `lengths` has the rows of each of an item's parts."""
    wanted_items, wanted, *others = box

    def one(item: list[str]) -> torch.Tensor:
        pieces, start = [], 0
        for key, length in zip(item, lengths, strict=True):
            own = slice(max(wanted.start - start, 0), min(wanted.stop - start, length))
            if own.start < own.stop:
                pieces.append(read(key, (own, *others)))
            start += length
        return torch.cat(pieces)

    return torch.stack(list(map(one, items[wanted_items])))
