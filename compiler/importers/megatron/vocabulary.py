"""The size of the vocabulary, and its padding."""

import json
from pathlib import Path

from shardwright.compiler.importers.megatron.flags import copy, path_of, spelled
from shardwright.compiler.importers.megatron.layout import TENSOR_RANKS
from shardwright.compiler.importers.translation import (
    REQUIRED,
    Translation,
    count,
    text,
    whole,
    word,
)

_GPT2_VOCAB = 50257
_ADDED_TO_WORD_PIECES = 2
"""[BOS] and [EOS]."""


def translate_vocabulary(source: Translation, folder: Path, usual_tokenizer: str) -> None:
    key, kind = "model.args.vocab", source.get("--tokenizer-type", word, usual_tokenizer)
    file, extra = _read(source.get("--vocab-file", text), folder), "--vocab-extra-ids"
    size = spelled(source, "--padded-vocab-size", "--vocab-size")
    if size in source:
        copy(source, size, key, count)
    elif tokens := _keys_in(file):
        source.put(key, tokens, "--vocab-file")
    elif kind.startswith("bertwordpiece") and file and not source.is_open(extra):
        tokens = len(file.splitlines()) + _ADDED_TO_WORD_PIECES + source.get(extra, whole, 0)
        source.put(key, tokens, "--vocab-file", extra, note="with [BOS] and [EOS]")
    elif (
        kind == "gpt2bpetokenizer"
        and "--vocab-file" in source
        and not source.is_open("--tokenizer-type")
    ):
        source.put(key, _GPT2_VOCAB, "the vocabulary", note="GPT-2's, as --vocab-file is not here")
    else:
        source.leave("the tokenizer's size", key, REQUIRED)
    if kind.startswith("bertwordpiece") and extra in source.unsettled():
        source.skip(f"{key} must count them; the vocabulary's last tokens are the sentinels", extra)

    name, ranks = "--make-vocab-size-divisible-by", spelled(source, *TENSOR_RANKS)
    if size == "--padded-vocab-size" and size in source:
        source.put(key + "_multiple", 1, size)
        source.skip("the padded size is given", name, "--vocab-size")
    elif source.is_open(name):
        source.leave(name, key + "_multiple", REQUIRED)
    else:
        multiple = source.get(name, count, 128) * source.get(ranks, count, 1)
        source.put(key + "_multiple", multiple, name, note="times the script's tp")


def _read(vocab_file: str | None, folder: Path) -> bytes:
    path = Path(path_of(vocab_file or "", folder))
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError:
        return b""


def _keys_in(file: bytes) -> int | None:
    try:
        tokens = json.loads(file)
    except (ValueError, RecursionError):
        return None
    return len(tokens) if isinstance(tokens, dict) else None
