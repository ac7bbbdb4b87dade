"""How many targets count in the loss, where some are masked."""

import numpy as np

from shardwright.backends.runtime.data.documents import BLOCK
from shardwright.backends.runtime.data.formats import TokenFile
from shardwright.backends.runtime.data.tokens import Corpus
from shardwright.backends.runtime.errors import UsageError
from shardwright.compiler.config.schema import DataConfig

COUNT_LIMIT = 2**26
"""A corpus of more tokens is not read through to see what `data.overlong` cuts off."""


def is_counted_whole(corpus: Corpus, data: DataConfig) -> bool:
    """Whether `count_targets` leaves in what `data.overlong` cuts off."""
    return data.overlong != "split" and corpus.tokens > COUNT_LIMIT


def count_targets(corpus: Corpus, data: DataConfig) -> int:
    if corpus.tokens > COUNT_LIMIT or (data.pack and data.overlong == "split"):
        return sum(file.mask.counted if file.mask else len(file.tokens) for file in corpus.files)
    return sum(_count_kept(file, corpus, data) for file in corpus.files)


def check_targets(corpus: Corpus, data: DataConfig) -> None:
    masks = [file.mask for file in corpus.files]
    if not all(masks) or count_targets(corpus, data):
        return
    is_cut = data.overlong != "split" and any(mask and mask.counted for mask in masks)
    raise UsageError(
        "no target of this data counts in the loss",
        at=", ".join(map(str, corpus.paths)),
        note=f"data.overlong={data.overlong} cuts off all that would" if is_cut else None,
        help=f"raise train.seq_len above {corpus.seq_len}" if is_cut else "give data with answers",
    )


def _count_kept(file: TokenFile, corpus: Corpus, data: DataConfig) -> int:
    assert file.index is not None
    total, longest = 0, corpus.longest
    for first in range(0, file.index.documents, BLOCK):
        bounds = file.index.bounds(first, first + BLOCK)
        starts, lengths = bounds[:-1] - bounds[0], np.diff(bounds)
        if data.overlong != "split":
            lengths = np.where(lengths > longest, longest * (data.overlong == "truncate"), lengths)
        stops = starts + lengths
        if not data.pack:  # A sample's first token is no target.
            starts = np.minimum(starts + corpus.overlap, stops)
        if file.mask:
            counting = np.flatnonzero(file.mask.counts(int(bounds[0]), int(bounds[-1])))
            starts, stops = counting.searchsorted(starts), counting.searchsorted(stops)
        total += int((stops - starts).sum())
    return total
