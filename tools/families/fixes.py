"""What shrinking by name gets wrong: sizes that must agree, and kinds of layer that it loses."""

from typing import Any

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": [_LOCAL, _GLOBAL] * 2,
    "num_kv_shared_layers": 2,
    "intermediate_size": 48,
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
}
# Attention's scores are not scaled. With heads of 8, the plain model's own fp32 and fp64 gradient
# norms part by a third of the tolerance in the second step.
_UNSCALED = {"head_dim": 4, "global_head_dim": 4}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
_FEW_EXPERTS = {"num_experts": 4}  # where the config stores it under another name

FIXES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["kolibri1", "mellum", "qwen3_moe"], _FEW_EXPERTS),
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},  # It has no sparse attention at this length.
    "cohere_compass_text": {"rope_parameters": {_GLOBAL: _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dory": {
        # Its scales are stored in this unit. With our noise on the default, even the plain model's
        # fp32 and fp64 gradients part by percents.
        "initializer_range": 1.0,
        "num_hidden_layers": 3,
        "layer_types": [_LOCAL, _GLOBAL, _LOCAL],
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "gemma3n": {"text_config": _SHARED_KEYS},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4": {"text_config": _UNSCALED},
    "gemma4_text": _UNSCALED,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "kolibri1_1": {
        **_FEW_EXPERTS,
        "head_dim": 16,
        "index_head_dim": 16,
        "index_num_heads": 2,
        "index_layers": [2],
        "kv_source_layers": [0, 1, 2],
    },
    "lfm2": {"layer_types": ["conv", _GLOBAL], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", _GLOBAL]},
    "longcat_flash": {"head_dim": 4, "num_key_value_heads": 4},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_shape": [3, 4],
        "axial_pos_embds_dim": [8, 24],
        "local_attn_chunk_length": 4,
        "lsh_attn_chunk_length": 4,
        "num_buckets": 4,
        "hash_seed": 0,
    },
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
    },
}
