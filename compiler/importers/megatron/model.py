"""The model's flags, as arguments of the shipped `megatron`, `bert` or `t5`."""

import re
from pathlib import Path

from shardwright.compiler.importers.megatron.flags import choose, copy, is_on, spelled
from shardwright.compiler.importers.megatron.vocabulary import translate_vocabulary
from shardwright.compiler.importers.translation import REQUIRED, Translation, count, number, word

_ARGS = "model.args."
_PROGRAMS = r"(?<![a-z])(bert|t5|mamba|hybrid|retro|vision|vlm|ict)(?![a-z])"
_TASKS = {"bert": "masked_lm", "t5": "seq2seq"}
_NUMBERS = (
    # The flag's names, our argument, its kind and their default.
    (("--num-layers", "--encoder-num-layers"), "layers", count, REQUIRED),
    (("--hidden-size",), "hidden", count, REQUIRED),
    (("--num-attention-heads",), "heads", count, REQUIRED),
    (("--ffn-hidden-size",), "ffn", count, None),
    (("--kv-channels",), "head_size", count, None),
    (("--norm-epsilon", "--layernorm-epsilon"), "norm_eps", number, 1e-5),
    (("--hidden-dropout",), "dropout", number, 0.1),
    (("--attention-dropout",), "attention_dropout", number, 0.1),
    (("--init-method-std",), "std", number, 0.02),
)
_ONLY_FOR_GPT = (
    "--disable-bias-linear --group-query-attention --num-query-groups --swiglu --squared-relu "
    "--use-rotary-position-embeddings --rotary-base --rotary-percent"
)


def translate_model(source: Translation, program: str, folder: Path) -> None:
    found = re.search(_PROGRAMS, name := Path(program).name)
    spec = found[1] if found else "megatron"
    if found and spec not in _TASKS:
        source.refuse(name, f"it trains {spec}, not a GPT, BERT or T5", instead="model.spec")
    else:
        source.put("model.spec", spec, "the model")
    for names, argument, kind, default in _NUMBERS:
        copy(source, spelled(source, *names), _ARGS + argument, kind, default)
    name = "--untie-embeddings-and-output-weights"
    source.put(_ARGS + "tied", not is_on(source, name), name)
    if spec in _TASKS:
        _translate_encoder(source, spec)
    else:
        _translate_gpt(source)
    translate_vocabulary(source, folder, "bertwordpiece" if spec in _TASKS else "gpt2bpetokenizer")


def _translate_encoder(source: Translation, spec: str) -> None:
    source.put("model.task", _TASKS[spec], "the model")
    if spec == "t5":
        copy(source, "--decoder-num-layers", _ARGS + "decoder_layers", count)
    copy(source, "--max-position-embeddings", _ARGS + "context", count, REQUIRED)
    tanh, unfused = "--openai-gelu", "--no-bias-gelu-fusion"
    is_tanh = is_on(source, tanh) or not is_on(source, unfused)
    source.put(_ARGS + "tanh_gelu", is_tanh, "the activation", tanh, unfused)
    reason = f"the shipped `{spec}` has no such option"
    source.expect("--normalization", word, "layernorm", reason)
    source.expect("--position-embedding-type", word, "learned_absolute", reason)
    for name in filter(source.__contains__, _ONLY_FOR_GPT.split()):
        source.refuse(name, reason)
    source.skip("every linear has a bias", "--add-qkv-bias")


def _translate_gpt(source: Translation) -> None:
    source.put(_ARGS + "bias", not is_on(source, name := "--disable-bias-linear"), name)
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
