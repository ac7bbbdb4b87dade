"""What is trained on."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from shardwright.compiler.config.schema.values import DataPath, Natural, PathOrName, Positive, Range


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: DataPath | list[DataPath] | None = None
    """Files of tokens, text or records, or patterns of them. None is a built-in text."""
    weights: list[Positive] | None = None
    """The share of the samples that each item of `path` gives. None reads them end to end."""
    dataset: dict[str, Any] | None = None
    """The user's torch Dataset: its import path under `_target_`, and its keyword arguments."""
    tokenizer: PathOrName | None = None
    """A hub name or a folder. None is the model's tokenizer."""
    field: str | None = None
    """The field of each record to train on. None looks for the usual names."""
    target_field: str | None = None
    """For `seq2seq`, the field of each record's target. `field` is then its source."""
    chat_template: bool = False
    """Prompts and completions become turns of a chat."""
    shuffle: bool = True
    """False reads the samples in order."""
    pack: bool = True
    """False puts one padded document in each sample."""
    mask_documents: bool = False
    """Packed documents do not attend to each other."""
    end_of_text: Natural | None = None
    """The token between documents, in data with no index. None is the tokenizer's."""
    overlong: Literal["split", "truncate", "drop"] = "split"
    """What becomes of a document that is longer than a sample."""
    mask_rate: Annotated[float, Range(above=0, below=1)] = 0.15
    """The share of a text's tokens that `masked_lm` and `seq2seq` hide."""
    mask_span: Annotated[int, Range(at_least=1, at_most=1000)] | None = None
    """The most words that are hidden together. None is 3 for `masked_lm` and 10 for `seq2seq`."""
    mask_token: Natural | None = None
    """The mask, or the sentinel from which the others count down. None is the tokenizer's."""
