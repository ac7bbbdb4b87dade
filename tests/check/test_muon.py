"""Muon's iteration magnifies rounding, yet its check has the standard limit on the update."""

import pytest

from tests.muon.support import MUON


@pytest.fixture(scope="module")
def program(family, tmp_path_factory):
    out = tmp_path_factory.mktemp("muon") / "out"
    family("gpt2").compile(out, MUON, "dp=2 zero=2 train.grad_clip=0.05 optimizer.muon_lr_scale=2")
    return out


def test_a_clipped_run_agrees_with_no_limit_widened(program, checked):
    report = checked(program)
    assert report.fault is None, report
    compared = [each for each in report.measurements if each.key.kind in ("direction", "update")]
    assert {each.key.kind for each in compared} == {"direction", "update"}
    assert not any(each.rounding for each in compared)


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("(1 - decay)", "(1 - decay) * 1.05", "direction"),
        ("rule[0] * ratio", "rule[0] * ratio * 1.005", "update"),
    ],
)
def test_a_small_fault_is_found(old, new, kind, program, checked, edited):
    report = checked(edited(program, "runtime/muon.py", old, new))
    assert report.first.key.kind == kind
