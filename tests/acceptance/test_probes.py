"""Evaluation, `debug.watch` and `debug.detect_nan` together, on more models and layouts."""

import pytest

from tests.probes import nets
from tests.probes.support import metrics
from tests.probes.test_evaluation import eval_losses, held_out, plain_eval_loss
from tests.support.oracle import GRAD_NORM, LOSS, module_case
from tests.support.ranks import run_program, torchrun

EVERYTHING = "debug.watch=['*'] debug.detect_nan=true"


@pytest.mark.parametrize(
    "name, layout",
    [
        ("gpt2", "tp=3 pp=2 schedule=interleaved attention=math"),
        ("bloom", "dp=2 tp=2 zero=2 recompute=full"),
        ("gemma2", "tp=2 sequence=true schedule=zero_bubble loss_chunk=5"),
        ("FrozenBottom", "dp=2 pp=2 zero=3 params=nvme"),
        ("Looped", "tp=2 recompute=selective"),
        ("ParallelLists", "pp=2 schedule=gpipe"),
        ("Custom", "tp=2"),
        ("BuiltIn", "tp=2"),
        ("Quotients", "tp=3"),
        ("Complex", "tp=2"),
    ],
)
def test_every_module_is_watched_alike_in_two_layouts(family, net, tmp_path, name, layout):
    case = family(name) if name.islower() else net(name)
    batch = held_out(case, tmp_path / "held.bin")
    norms = []
    for out, settings in ((tmp_path / "one", ""), (tmp_path / "many", layout)):
        case.check(out, settings, EVERYTHING, f"eval.path={tmp_path / 'held.bin'}")
        assert eval_losses(out) == {3: plain_eval_loss(case, out, batch)}
        norms.append({k: v for k, v in metrics(out)[-1].items() if k.startswith("watch/")})
    assert norms[0]
    assert norms[1] == pytest.approx(norms[0], rel=GRAD_NORM)


def test_a_nan_ends_a_torchrun_job_with_one_message(tmp_path, out):
    model = {"module": {"_target_": f"{nets.__name__}.Net", "fault": "backward"}}
    module_case(tmp_path, nets.Net("backward"), model).compile(out, "pp=2 debug.detect_nan=true")
    finished = torchrun(out, timeout=120)
    assert finished.returncode == 1
    assert finished.stderr.count("is not finite, in step 1") == 1
    assert "hidden = hidden + (hidden * 0).sqrt()" in finished.stderr


def test_they_compose_with_masked_documents_and_the_z_loss(family, tmp_path):
    """The z-loss is no part of `eval_loss`, so at a rate of almost 0 it changes nothing."""
    common = "data.mask_documents=true data.end_of_text=7 eval.fraction=0.3 optimizer.lr=1e-12"
    losses = []
    for name, layout in (("one", ""), ("many", "tp=2 pp=2 loss_chunk=5 train.z_loss=0.5")):
        out = family("llama").compile(tmp_path / name, common, EVERYTHING, layout).out
        run_program(out)
        losses.append(eval_losses(out))
    assert losses[1] == pytest.approx(losses[0], rel=LOSS)
