"""The training data at compile time: text becomes token files, and token files are checked."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from shardwright.backends.runtime.data import tokens
from shardwright.backends.runtime.errors import UsageError
from shardwright.compiler.config.schema import Config
from shardwright.compiler.text import read_text
from shardwright.ir.diagnostics import Location, UserError

VERSION = 1
BYTE_VALUES = 256


@dataclass(frozen=True)
class PreparedData:
    entry: dict[str, Any]
    """For settings.json. Its `files` are relative to the program's folder, or absolute."""
    files: dict[str, Path]
    """Token files in the scratch folder, by their place in the program's folder."""
    description: str
    warnings: list[str]


@dataclass(frozen=True)
class _Tokenizer:
    name: str
    encode: Callable[[str], np.ndarray]
    end_of_text: int | None = None

    def stream(self, text: Iterable[str]) -> Iterator[np.ndarray]:
        yield from map(self.encode, text)
        if self.end_of_text is not None:
            yield np.array([self.end_of_text])


_BYTES = _Tokenizer("bytes as tokens", lambda text: np.frombuffer(text.encode(), np.uint8))


def prepare_data(
    config: Config, *, vocab: int, model_tokenizer: str | None, scratch: Path
) -> PreparedData:
    """Tokenise `data.path` into `scratch` where it is text, and check that it fits the model."""
    try:
        return _prepare(config, vocab, model_tokenizer, scratch)
    except UsageError as error:
        at = Location(error.at) if error.at else None
        raise UserError(
            error.message, at=at, key="data.path", note=error.note, help=error.help
        ) from None


def _prepare(
    config: Config, vocab: int, model_tokenizer: str | None, scratch: Path
) -> PreparedData:
    given = config.data.path
    sources = [Path(path) for path in ([given] if isinstance(given, str) else given or ())]
    if given == []:
        raise UserError("the list of data files is empty", key="data.path", help="name a file")
    texts: dict[Path | None, Iterable[str]] = {
        source: read_text(source) for source in sources if not tokens.is_token_file(source)
    }
    if not sources:
        texts[None] = (topics[name] for name in sorted(topics))

    warnings = []
    tokenizer = _BYTES
    if not texts:
        if config.data.tokenizer:
            warnings.append("data.tokenizer is not used, since the data is tokenised already")
    elif folder := config.data.tokenizer or model_tokenizer:
        tokenizer = _load_tokenizer(folder, config.data.tokenizer or "the model's tokenizer")
    elif config.model.hf and config.model.pretrained:
        warnings.append("the pretrained model has no tokenizer, so it gets bytes as tokens")
    if not sources and tokenizer is _BYTES and vocab < BYTE_VALUES:
        warnings.append(f"the built-in text's bytes are taken modulo the vocabulary of {vocab}")
        tokenizer = _Tokenizer(_BYTES.name, lambda text: _BYTES.encode(text) % vocab)

    suffix = ".bin" if vocab <= 2**16 else ".u32"
    files: dict[str, Path] = {}
    written: dict[Path | None, str] = {}
    for number, (source, text) in enumerate(texts.items()):
        name = written[source] = f"data/tokens-{number}{suffix}"
        files[name] = scratch / name
        _write_tokens(files[name], tokenizer, text, vocab, str(source or "the built-in text"))
    names = [written.get(source, str(source)) for source in sources] or [written[None]]

    paths = [files.get(name, Path(name)) for name in names]
    count = sum(path.stat().st_size // tokens.DTYPES[path.suffix].itemsize for path in paths)
    origin = ", ".join(source.name for source in sources) or "the built-in text"
    if written and count <= config.train.seq_len:  # name the text, not the scratch file
        raise tokens.too_little_data(count, config.train.seq_len, origin)
    corpus = tokens.Corpus(paths, vocab=vocab, seq_len=config.train.seq_len)

    if len(sources) > 3:
        origin = f"{len(sources)} files"
    if texts:
        origin += f" ({tokenizer.name})"
    description = f"{origin}: {corpus.tokens:,} tokens, {corpus.samples:,} samples"
    return PreparedData({"version": VERSION, "files": names}, files, description, warnings)


def _write_tokens(
    path: Path, tokenizer: _Tokenizer, text: Iterable[str], vocab: int, origin: str
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    position = 0
    with path.open("wb") as file:
        for chunk in tokenizer.stream(text):
            if chunk.size and chunk.max() >= vocab:
                error = tokens.beyond_vocabulary(chunk, position, vocab, origin)
                if tokenizer is _BYTES:
                    error.note = "with no tokenizer, each byte of the text is a token"
                    error.help = f"set data.tokenizer, or use a vocabulary of {BYTE_VALUES} or more"
                raise error
            chunk.astype(tokens.DTYPES[path.suffix]).tofile(file)
            position += chunk.size


def _load_tokenizer(source: str, name: str) -> _Tokenizer:
    from transformers import AutoTokenizer  # takes seconds, and bytes do not need it

    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # its back ends raise errors of many types
        raise UserError(
            f"cannot load the tokenizer `{source}`",
            key="data.tokenizer",
            note=str(error).strip().partition("\n")[0],
            help="give a hub name, or a folder that holds tokenizer.json",
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        # From a folder with a model's config alone, transformers makes an empty tokenizer.
        raise UserError(
            f"the tokenizer `{source}` has no vocabulary",
            key="data.tokenizer",
            help="give a hub name, or a folder that holds tokenizer.json",
        )

    def encode(text: str) -> np.ndarray:
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return np.array(ids, dtype=np.int64)

    return _Tokenizer(name, encode, tokenizer.eos_token_id)
