"""From token files to each rank's batches."""

from .batch import Batch, MicroBatch
from .loader import Loader, count_steps
from .opening import open_corpus
from .source import permute
from .tokens import Corpus

__all__ = ["Batch", "Corpus", "Loader", "MicroBatch", "count_steps", "open_corpus", "permute"]
