"""Tiny configs of transformers' families, with a prime vocabulary and no dropout."""

from transformers import AutoConfig

_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}

FAMILIES = {
    "llama": {**_LLAMA_LIKE, "attention_bias": True, "mlp_bias": True},
    "mistral": {**_LLAMA_LIKE, "sliding_window": 5},
    "qwen2": _LLAMA_LIKE,
    "qwen3": {**_LLAMA_LIKE, "head_dim": 8},
    "gemma2": {**_LLAMA_LIKE, "head_dim": 8, "sliding_window": 5},
    "phi3": _LLAMA_LIKE,
    "gpt_neox": {k: v for k, v in _LLAMA_LIKE.items() if k != "num_key_value_heads"},
    "gpt2": {
        "n_embd": 32,
        "n_layer": 4,
        "n_head": 4,
        "n_positions": 64,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    },
    "bloom": {"hidden_size": 32, "n_layer": 4, "n_head": 4},
    "opt": {
        "hidden_size": 32,
        "ffn_dim": 48,
        "word_embed_proj_dim": 16,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "dropout": 0.0,
    },
}


def tiny_config(family, **changes):
    tokens = {"vocab_size": 101, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return AutoConfig.for_model(family, **{**tokens, **FAMILIES[family], **changes})
