"""Tries every causal language model of transformers at a tiny size: `make families`."""

import os

# Read when torch and transformers are imported. A thread pool would not survive our forks.
os.environ.update(
    OMP_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRANSFORMERS_VERBOSITY="error",
)
