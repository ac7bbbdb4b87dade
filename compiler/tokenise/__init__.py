"""Text and records become token files, as a stream and on all cores."""

from shardwright.compiler.tokenise.pipeline import progress_bar, tokenise
from shardwright.compiler.tokenise.reading import holds_records
from shardwright.compiler.tokenise.records import Recipe, pair_fields
from shardwright.compiler.tokenise.tokenizer import Bytes, Tokenizer, load_tokenizer
from shardwright.compiler.tokenise.writer import BareWriter, PairWriter

__all__ = [
    "BareWriter",
    "Bytes",
    "PairWriter",
    "Recipe",
    "Tokenizer",
    "holds_records",
    "load_tokenizer",
    "pair_fields",
    "progress_bar",
    "tokenise",
]
