"""Tiny mixtures of experts from transformers, each with something that the others lack."""

from transformers import AutoConfig

from tests.support.families import FAMILIES
from tests.support.oracle import hugging_face_case

_COMMON = {
    **FAMILIES["qwen2"],
    "num_hidden_layers": 2,
    "vocab_size": 101,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "num_experts_per_tok": 2,
}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    # A dense layer, then a sparse one.
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    # A shared expert.
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 24,
    },
    # Biases, transposed matrices, interleaved halves, an activation of its own and an odd width.
    "gpt_oss": {
        "num_local_experts": 4,
        "head_dim": 8,
        "sliding_window": 5,
        "intermediate_size": 23,
    },
    # A router of sigmoids, with a bias that decides its choices alone.
    "glm4_moe": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "head_dim": 8,
    },
}


def mixture_config(family, **changes):
    return AutoConfig.for_model(family, **{**_COMMON, **MIXTURES[family], **changes})


def mixture_case(folder, family, **changes):
    case = hugging_face_case(folder, mixture_config(family, **changes), steps=2)
    case.module.set_experts_implementation("eager")  # the loop, which takes any width
    return case
