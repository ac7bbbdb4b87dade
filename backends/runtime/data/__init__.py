"""From token files to each rank's batches."""

from .batch import Batch, MicroBatch
from .loader import Loader, count_steps
from .opening import open_corpus
from .source import permute

__all__ = ["Batch", "Loader", "MicroBatch", "count_steps", "open_corpus", "permute"]
