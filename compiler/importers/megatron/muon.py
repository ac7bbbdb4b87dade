"""Muon's flags."""

from shardwright.compiler.importers.megatron.flags import choose, copy, is_on, spelled
from shardwright.compiler.importers.translation import REQUIRED, Translation, count, number

_SHAPE_RULES = {"spectral": "match_rms_adamw", "shape_scaling": "original"}
_SPECTRAL_OVER_RMS = 5
"""Their `spectral` lacks the 0.2 of `match_rms_adamw`."""


def translate_muon(source: Translation) -> None:
    """After the layout and the weight decay."""
    copy(source, "--muon-momentum", "optimizer.momentum", number, 0.9)
    name = spelled(source, "--muon-use-nesterov", "--muon-nesterov")
    source.put("optimizer.nesterov", is_on(source, name), name)
    copy(source, "--muon-num-ns-steps", "optimizer.ns_steps", count, 5)
    _translate_scale(source)

    if source.values.get(name := "--muon-coefficient-type") == "simple":
        source.skip("these are our coefficients", name)
    else:
        source.refuse(name, "each step of the iteration has the same optimizer.ns_coefficients")
    is_blockwise = source.values.get(name := "--muon-tp-mode", "blockwise") == "blockwise"
    if is_blockwise and source.settings.get("parallel.tp") != 1:
        source.refuse(name, "a matrix is orthogonalised whole, not in each rank's block")
    else:
        source.skip("a matrix is orthogonalised whole", name)
    source.skip("the iteration runs in bf16", "--muon-fp32-matmul-prec")


def _translate_scale(source: Translation) -> None:
    key, name = "optimizer.muon_lr_scale", "--muon-extra-scale-factor"
    rule = choose(source, "--muon-scale-mode", "optimizer.adjust_lr_fn", _SHAPE_RULES, "spectral")
    if rule is None or source.is_open(name):
        source.leave(name, key, REQUIRED)
        return
    scale = source.get(name, number, 1.0) * (_SPECTRAL_OVER_RMS if rule != "original" else 1)
    source.put(key, scale, name)
    if scale != 1 and source.settings.get("optimizer.weight_decay"):
        reason = f"it follows their rate, so it is {scale:g} times as strong; see optimizer.groups"
        source.refuse("the weight decay of Muon's matrices", reason)
