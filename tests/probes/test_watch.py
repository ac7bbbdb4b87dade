"""`debug.watch` gives the plain model's norms in every layout."""

import copy

import pytest
import torch

from shardwright.ir.diagnostics import UserError
from tests.emit.test_program import assert_passes_ruff
from tests.probes.support import metrics, plain_loss, samples
from tests.support.oracle import GRAD_NORM
from tests.support.ranks import run_program

WATCHED = [
    "model.embed_tokens",
    *(f"model.layers.{n}.{name}" for n in (0, 1) for name in ("mlp", "self_attn.q_proj")),
    *("model.layers.1", "model.layers.1.self_attn", "model.layers.1.mlp.act_fn", "lm_head"),
]
PATTERNS = (
    "debug.watch=[embed_tokens,'layers.{0..1}.mlp','layers.{0,1}.*.q_proj',layers.1,"
    "layers.1.self_attn,layers.1.mlp.act_fn,lm_head]"
)


def plain_norms(case, names):
    """Of the first two steps."""
    module, outputs = copy.deepcopy(case.module).train(), {}

    def keep(submodule, _, output):
        outputs[submodule] = output[0] if isinstance(output, tuple) else output
        outputs[submodule].retain_grad()

    watched = {name: module.get_submodule(name) for name in names}
    for submodule in watched.values():
        submodule.register_forward_hook(keep)
    optimizer = torch.optim.SGD(module.parameters(), case.lr)
    for batch in samples(case.tokens, case.seq_len).split(case.global_batch)[:2]:
        optimizer.zero_grad()
        plain_loss(module, batch).backward()
        norms = {}
        for name, submodule in watched.items():
            norms[f"watch/{name}/output_norm"] = outputs[submodule].norm().item()
            norms[f"watch/{name}/output_grad_norm"] = outputs[submodule].grad.norm().item()
            if grads := [parameter.grad.flatten() for parameter in submodule.parameters()]:
                norms[f"watch/{name}/grad_norm"] = torch.cat(grads).norm().item()
        yield norms
        optimizer.step()


def logged(out):
    return [{k: v for k, v in line.items() if k.startswith("watch/")} for line in metrics(out)]


@pytest.mark.parametrize(
    "layout",
    [
        "tp=3 sequence=true recompute=full loss_chunk=5 debug.detect_nan=true",
        "dp=2 pp=2 zero=3 schedule=zero_bubble recompute=selective optimizer=nvme",
    ],
)
def test_norms_are_the_plain_models(family, out, layout):
    case = family("llama", tie_word_embeddings=True)
    case.check(out, layout, PATTERNS)
    for ours, plain in zip(logged(out), plain_norms(case, WATCHED), strict=False):
        assert ours == pytest.approx(plain, rel=GRAD_NORM)
    assert_passes_ruff(out)


def test_fp16s_loss_scale_is_taken_out(faulty, out):
    case = faulty()
    case.compile(out, "precision=fp16 train.loss_scale.initial=1024 debug.watch=[layers.1]")
    run_program(out)
    rounding = 10 * torch.finfo(torch.float16).eps
    assert logged(out)[0] == pytest.approx(next(plain_norms(case, ["layers.1"])), rel=rounding)


@pytest.mark.parametrize(
    "pattern, words",
    [("layers.*.upp", r"not in the model(.|\n)*watch `layers.\*.up`"), ("unused", "nothing to")],
)
def test_a_pattern_that_would_log_nothing_is_refused(faulty, out, pattern, words):
    with pytest.raises(UserError, match=words) as refusal:
        faulty().compile(out, f"debug.watch=[head,'{pattern}']")
    assert refusal.value.key == "debug.watch"
    assert not out.exists()
