"""The name that `data.tokens` and `data.formats` have in release 0.1.0."""

from .data.formats import DTYPES, is_token_file, unsupported_format
from .data.tokens import SCAN_LIMIT, Corpus, beyond_vocabulary, too_little_data

__all__ = [
    "DTYPES",
    "SCAN_LIMIT",
    "Corpus",
    "beyond_vocabulary",
    "is_token_file",
    "too_little_data",
    "unsupported_format",
]
