"""Any transformers config at a tiny size, by the names of its attributes."""

import copy
import dataclasses
import re
from typing import Any

from transformers import CONFIG_MAPPING

from tests.support.oracle import VOCAB
from tools.families.fixes import FIXES

LAYERS = 2
"""At least; more where it takes more to have each kind of layer."""

# The first pattern that matches a whole name gives its size. No size is ever raised.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input|_base)?|encoder_hash_byte_group_vocab": VOCAB,
    r"hidden_size_per_layer_input|\w+_(rank|lowrank)|router_hidden_size|d_rel": 8,
    r"hidden_size(_global)?|d_model|n_embd|emb_dim|embedding_dim|lru_width|dim_model_base": 32,
    r"\w*embedding_size|\w+_embed_dim|word_embed_proj_dim|(backbone_hidden|input)_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|\w*ffn_hidden_size|d?_?ff|dim_ff|[dn]_inner": 48,
    r"feed_forward_size|prompt_mid_dim": 48,
    r"qk_(rope|nope)_head_dim|rotary_dim": 4,
    r"\w*head_?dim|d_head|dim_head|d_kv|kv_channels|attention_head_size|mamba_d_head": 8,
    r"\w*(key_value|kv|key)_heads|num_query_groups": 2,
    r"\w*heads?": 4,
    r"\w*experts_per_tok\w*|moe_(k|topk)|top_k_experts": 2,
    r"(\w+_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"\w*state_size|mamba_d_state|(mamba_|attention_)?chunk_size": 4,
    r"(sliding|attention|keep)_window(_size)?|window_size|local_attention": 6,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_\w+_positions": 64,
    r"original_max_position_embeddings|context_length": 32,
}
_DEPTH = re.compile(
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|num_blocks|depth"
)
_RANDOM = re.compile(r"\w*(drop|jitter|noise)\w*")
_KINDS = re.compile(r"\w*layer_types|layers_block_type|indexer_types|no_rope_layers|\w+_per_layer")
# Some configs leave these to be filled in, and cannot do without them.
_UNSET = {"head_dim": 8, "num_key_value_heads": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}


def tiny_config(model_type: str) -> Any:
    config_class = CONFIG_MAPPING[model_type]
    fixes = copy.deepcopy(FIXES.get(model_type, {}))
    return config_class(**_merge(_shrunk(config_class()), fixes))


def _shrunk(config: Any) -> dict[str, Any]:
    """The arguments that build a small `config`."""
    values = {
        field.name: vars(config)[field.name]
        for field in dataclasses.fields(config)
        if field.name in vars(config)
    }
    depth = next((v for name, v in values.items() if _DEPTH.fullmatch(name)), None)
    kept = _kept_layers(values, depth) if isinstance(depth, int) else list(range(LAYERS))
    small = {name: _shrink(name, value, depth, kept) for name, value in values.items()}
    if values.get("num_key_value_heads", 0) == values.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "is_decoder" in small:
        small["is_decoder"] = True
    return small


def _kept_layers(values: dict[str, Any], depth: int) -> list[int]:
    """The first layers, and the first of each other kind."""
    lists = (v for name, v in values.items() if _KINDS.fullmatch(name) and isinstance(v, list))
    kinds = list(zip(*(each for each in lists if len(each) == depth), strict=True))
    return sorted({*range(min(LAYERS, depth)), *map(kinds.index, kinds)})


def _shrink(name: str, value: Any, depth: int | None, kept: list[int]) -> Any:
    if value is None:
        return _UNSET.get(name)
    if hasattr(value, "to_dict"):
        return {"model_type": value.model_type, **_shrunk(value)}
    if isinstance(value, bool):
        return value and name != "use_cache"
    if isinstance(value, dict):
        return {key: _shrink(str(key), item, None, kept) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [value[index] for index in kept] if len(value) == depth else value
        return type(value)(_shrink(name, item, None, kept) for item in items)
    if isinstance(value, int | float) and _RANDOM.fullmatch(name):
        return type(value)(0)
    if not isinstance(value, int):
        return value
    if _DEPTH.fullmatch(name):
        return len(kept)
    if re.fullmatch(r"(pad|bos|eos|sep|cls|decoder_start)_token_id", name):
        return value if value < VOCAB else VOCAB - 1
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
    return min(value, size)


def _merge(values: dict[str, Any], fixes: dict[str, Any]) -> dict[str, Any]:
    merged = {**values, **fixes}
    for name, fix in fixes.items():
        if isinstance(fix, dict) and isinstance(values.get(name), dict):
            merged[name] = _merge(values[name], fix)
    return merged
