"""The model's flags, as arguments of conf/models/megatron.sw."""

import json
import re
from pathlib import Path

from shardwright.compiler.importers.megatron.flags import choose, copy, is_on, path_of, spelled
from shardwright.compiler.importers.megatron.layout import TENSOR_RANKS
from shardwright.compiler.importers.translation import (
    REQUIRED,
    Translation,
    count,
    number,
    text,
    word,
)

_ARGS = "model.args."
_GPT2_VOCAB = 50257
_NUMBERS = (
    # The flag's names, our argument, its kind and their default.
    (("--num-layers",), "layers", count, REQUIRED),
    (("--hidden-size",), "hidden", count, REQUIRED),
    (("--num-attention-heads",), "heads", count, REQUIRED),
    (("--ffn-hidden-size",), "ffn", count, None),
    (("--kv-channels",), "head_size", count, None),
    (("--norm-epsilon", "--layernorm-epsilon"), "norm_eps", number, 1e-5),
    (("--hidden-dropout",), "dropout", number, 0.1),
    (("--attention-dropout",), "attention_dropout", number, 0.1),
    (("--init-method-std",), "std", number, 0.02),
)
_SWITCHES = (
    # The flag, our argument, and its value with the flag.
    ("--disable-bias-linear", "bias", False),
    ("--untie-embeddings-and-output-weights", "tied", False),
)


def translate_model(source: Translation, program: str, folder: Path) -> None:
    if other := re.search(
        r"(?<![a-z])(bert|t5|mamba|hybrid|retro|vision|vlm|ict)(?![a-z])", Path(program).name
    ):
        source.refuse(Path(program).name, f"it trains {other[1]}, not a GPT", instead="model.spec")
    else:
        source.put("model.spec", "megatron", "the model")
    for names, argument, kind, default in _NUMBERS:
        copy(source, spelled(source, *names), _ARGS + argument, kind, default)
    for name, argument, value in _SWITCHES:
        source.put(_ARGS + argument, value if is_on(source, name) else not value, name)
    if is_on(source, "--add-qkv-bias"):
        source.put(_ARGS + "qkv_bias", True, "--add-qkv-bias")
    if is_on(source, name := "--group-query-attention"):
        if (groups := copy(source, "--num-query-groups", _ARGS + "kv_heads", count, 1)) is None:
            source.leave(name, _ARGS + "kv_heads")
        else:
            source.put(_ARGS + "kv_heads", groups, name)
    else:
        source.skip(f"Megatron-LM ignores it without {name}", "--num-query-groups")
    norms = {"layernorm": False, "rmsnorm": True}
    choose(source, "--normalization", _ARGS + "rms_norm", norms, "layernorm")
    _translate_activation(source)
    _translate_positions(source)
    _translate_vocabulary(source, folder)


def _translate_activation(source: Translation) -> None:
    key, unfused = _ARGS + "activation", "--no-bias-gelu-fusion"
    named = {"--swiglu": "swiglu", "--squared-relu": "squared_relu", "--openai-gelu": "gelu_tanh"}
    if name := next((name for name in named if is_on(source, name)), None):
        source.put(key, named[name], name)
    elif is_on(source, unfused) or "--disable-bias-linear" in source:
        source.put(key, "gelu", unfused)
    else:
        source.put(key, "gelu_tanh", "the activation", note="as their fused kernel computes it")


def _translate_positions(source: Translation) -> None:
    key, name, length = _ARGS + "position", "--position-embedding-type", "--max-position-embeddings"
    if is_on(source, legacy := "--use-rotary-position-embeddings"):
        position = "rotary"
        source.put(key, position, legacy, name)
    else:
        kinds = {"learned_absolute": "learned", "rope": "rotary", "none": "none"}
        position = choose(source, name, key, kinds, "learned_absolute")
    base = spelled(source, "--rotary-base", "--rope-theta")
    if position in ("rotary", None):
        copy(source, base, _ARGS + "rope_theta", number, 10000)
        source.expect("--rotary-percent", number, 1, "all of each head is rotated")
    else:
        source.skip("positions are not rotary", base, "--rotary-percent")
    if position in ("learned", None):
        copy(source, length, _ARGS + "context", count, REQUIRED)
    else:
        source.skip("there is no table of positions", length, "--no-position-embedding")


def _translate_vocabulary(source: Translation, folder: Path) -> None:
    key, kind = _ARGS + "vocab", source.get("--tokenizer-type", word, "gpt2bpetokenizer")
    size = spelled(source, "--padded-vocab-size", "--vocab-size")
    if size in source:
        copy(source, size, key, count)
    elif tokens := _tokens_in(source.get("--vocab-file", text), folder):
        source.put(key, tokens, "--vocab-file")
    elif (
        kind == "gpt2bpetokenizer"
        and "--vocab-file" in source
        and not source.is_open("--tokenizer-type")
    ):
        source.put(key, _GPT2_VOCAB, "the vocabulary", note="GPT-2's, as --vocab-file is not here")
    else:
        source.leave("the tokenizer's size", key, REQUIRED)

    name, ranks = "--make-vocab-size-divisible-by", spelled(source, *TENSOR_RANKS)
    if size == "--padded-vocab-size" and size in source:
        source.put(key + "_multiple", 1, size)
        source.skip("the padded size is given", name, "--vocab-size")
    elif source.is_open(name):
        source.leave(name, key + "_multiple", REQUIRED)
    else:
        multiple = source.get(name, count, 128) * source.get(ranks, count, 1)
        source.put(key + "_multiple", multiple, name, note="times the script's tp")


def _tokens_in(vocab_file: str | None, folder: Path) -> int | None:
    path = Path(path_of(vocab_file or "", folder))
    try:
        tokens = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return None
    return len(tokens) if isinstance(tokens, dict) else None
