"""From token files to each rank's batches."""

from .loader import Batch, Loader, MicroBatch, count_steps, open_corpus, permute

__all__ = ["Batch", "Loader", "MicroBatch", "count_steps", "open_corpus", "permute"]
