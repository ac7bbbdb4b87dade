"""Mixtures of experts: their sizes, their balance loss and their ranks."""

from shardwright.compiler.importers.megatron.flags import copy, is_on
from shardwright.compiler.importers.translation import Translation, count, number, word

_ARGS = "model.args."
_EXPERTS, _RANKS = "--num-experts", "--expert-model-parallel-size"
_BALANCING, _WEIGHT = "--moe-router-load-balancing-type", "--moe-aux-loss-coeff"
_KERNELS = (
    "--moe-grouped-gemm --moe-use-legacy-grouped-gemm --moe-token-dispatcher-type "
    "--moe-permute-fusion --moe-router-fusion --moe-enable-deepep --moe-layer-recompute "
    "--moe-per-layer-logging --expert-tensor-parallel-size"
)


def translate_experts(source: Translation) -> None:
    """After the model, the layout and the batch."""
    arguments = [source.settings.get(_ARGS + name) for name in ("activation", "bias")]
    if _EXPERTS not in source or arguments != ["swiglu", False]:
        if _EXPERTS in source:
            reason = "only a GPT's SwiGLU with no bias can be experts, so the model is dense"
            source.refuse(_EXPERTS, reason)
        source.expect(_RANKS, count, 1, "there are no experts")
        return
    copy(source, _EXPERTS, _ARGS + "experts", count)
    copy(source, "--moe-router-topk", _ARGS + "top_k", count, 2)
    copy(source, "--moe-ffn-hidden-size", _ARGS + "expert_ffn", count)
    name = "--moe-router-pre-softmax"
    source.put(_ARGS + "normalize", not is_on(source, name), name)
    source.expect("--moe-router-score-function", word, "softmax", "the router takes a softmax")
    source.expect("--moe-layer-freq", str, "1", "every layer has experts")
    source.skip("it changes no result, and the compiler decides it", *_KERNELS.split())
    _translate_balance(source)

    ep, dp = source.get(_RANKS, count, 1), source.settings.get("parallel.dp")
    if dp and dp % ep:
        reason = f"experts are dealt out within dp, and {ep} does not divide {dp}"
        source.refuse(_RANKS, reason, instead="parallel.ep")
    else:
        copy(source, _RANKS, "parallel.ep", count, 1)


def _translate_balance(source: Translation) -> None:
    key, kind = "train.balance_loss", source.values.get(_BALANCING, "aux_loss")
    if kind == "none":
        source.skip("there is no balance loss", _BALANCING, _WEIGHT)
    elif kind not in ("aux_loss", "seq_aux_loss"):
        for name in filter(source.__contains__, (_BALANCING, _WEIGHT)):
            source.refuse(name, "the one balance loss is `seq_aux_loss`", instead=key)
    else:
        weight = copy(source, _WEIGHT, key, number, 0.0)
        if kind == "aux_loss" and weight != 0 and source.settings.get("train.micro_batch") != 1:
            source.refuse(_BALANCING, "the loss is taken for each sequence, not each micro-batch")
        else:
            source.skip("the loss is the same as ours", _BALANCING)
