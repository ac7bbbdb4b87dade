"""A look through pairs of source and target, before a run meets them."""

import numpy as np

from shardwright.backends.runtime.data.corrupted import Pairs, not_a_pair
from shardwright.backends.runtime.data.documents import BLOCK
from shardwright.backends.runtime.data.formats import TokenFile


def count_truncated(pairs: Pairs) -> int:
    """Those whose source or target is too long. Refuses a document that is no pair."""
    total = 0
    for file in pairs.files:
        assert file.index is not None
        for first in range(0, file.index.documents, BLOCK):
            sources, targets = _lengths(file, first)
            maker = pairs.maker
            total += int(((sources > maker.seq_len) | (targets > maker.target_len)).sum())
    return total


def _lengths(file: TokenFile, first: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the sources and targets in the block of documents that starts at `first`."""
    assert file.index is not None
    assert file.mask is not None
    bounds = file.index.bounds(first, first + BLOCK)
    counts = file.mask.counts(int(bounds[0]), int(bounds[-1]))
    before, bounds = np.concatenate([[0], counts.cumsum()]), bounds - bounds[0]
    targets = np.diff(before[bounds])
    sources = np.diff(bounds) - targets
    is_mixed = before[bounds[:-1] + sources] != before[bounds[:-1]]
    if (bad := is_mixed | ((sources == 0) != (targets == 0))).any():
        raise not_a_pair(first + int(bad.argmax()), file.path)
    return sources, targets
