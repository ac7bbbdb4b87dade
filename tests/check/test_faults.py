"""An edit that changes the answer is found, and blamed on the right place."""

import pytest

from shardwright.compiler import compile_program

SMALL = "model.args.layers=2 model.args.hidden=16 train.seq_len=8 train.micro_batch=2"


def program(name, layout):
    @pytest.fixture(scope="module", name=name)
    def compiled(tmp_path_factory):
        out = tmp_path_factory.mktemp(name) / "out"
        overrides = [f"parallel.{word}" for word in layout.split()]
        compile_program("demo", [*SMALL.split(), *overrides, "train.global_batch=8", f"out={out}"])
        return out

    return compiled


_split = program("split", "dp=1 tp=2 pp=1")
_piped = program("piped", "dp=1 tp=1 pp=2")
_copied = program("copied", "dp=2 tp=1 pp=1")


def assert_blames(report, title, *lines):
    """Each of `lines` is a file's name and some text of the line that is shown from it."""
    fault = report.fault
    assert fault and fault.message.startswith(title), f"{report}\n{fault}"
    for file, text in lines:
        shown = [place.text for place in fault.locations if place.file.endswith(file)]
        assert any(text in line for line in shown), str(fault)


def test_a_wrong_constant(split, edited, checked):
    out = edited(split, "blocks.py", 'w["ln2.bias"], 1e-05', 'w["ln2.bias"], 1e-06')
    report = checked(out)
    lines = ("gpt.sw", "return x + "), ("blocks.py", "def layer_forward(")
    assert_blames(report, "the output of `blocks.0`", *lines)
    assert "the output of `embedding` still agrees" in report.fault.note
    assert "you edited or added blocks.py" in report.fault.note


def test_a_doubled_bias_shows_once_it_is_no_longer_zero(split, edited, checked):
    report = checked(edited(split, "blocks.py", 'add_(w["proj.bias"]', 'add_(2 * w["proj.bias"]'))
    assert_blames(report, "the output of `blocks.0` parts from the plain model's in step 2")


def test_a_dropped_all_reduce(split, edited, checked):
    report = checked(edited(split, "blocks.py", "all_reduce(d_ln2_out", "all_reduce(1 * d_ln2_out"))
    lines = ("gpt.sw", "ln2(x)"), ("blocks.py", "def layer_backward(")
    assert_blames(report, "the input gradient of `blocks.1`", *lines)
    assert "first wrong gradient is of `blocks.1.ln2." in report.fault.note
    assert "rank 1 differs" in report.fault.note


def test_a_gradient_off_by_a_factor_that_adam_hides(split, edited, checked):
    report = checked(edited(split, "blocks.py", 'dw["up.bias"] +=', 'dw["up.bias"] += 1.01 *'))
    lines = ("gpt.sw", "up(ln2(x))"), ("blocks.py", 'dw["up.bias"] += 1.01')
    assert_blames(report, "the gradient of `blocks.1.up.bias`", *lines)
    assert "1.01 times" in report.fault.note


def test_a_fault_in_one_replica(split, edited, checked):
    change = 'dw["norm.bias"] += (1 + tp.index) *'
    report = checked(edited(split, "blocks.py", 'dw["norm.bias"] +=', change))
    assert_blames(report, "the gradient of `norm.bias`")
    assert "rank 1 differs" in report.fault.note


def test_tied_copies_that_are_not_summed(piped, edited, checked):
    report = checked(
        edited(piped, "runtime/model.py", "self._sum_bucket(bucket, bucket.stages)", "pass")
    )
    lines = ("gpt.sw", "tokens(ids)"), ("gpt.sw", "head(norm(")
    assert_blames(report, "the gradient of `tokens.weight`", *lines)


def test_a_stage_that_scales_its_loss_wrongly(piped, edited, checked):
    change = "loss * batch.loss_scale", "loss * batch.loss_scale * 2"
    assert_blames(checked(edited(piped, "stages/stage_1.py", *change)), "the loss")


@pytest.mark.parametrize(
    ("file", "old", "new", "title"),
    [
        (
            "bucket_gradients",
            "dist.all_reduce(sent, ",
            "dist.all_reduce(sent.clone(), ",
            "the gradient of `norm.",
        ),
        ("optimizer", "totals[1].sqrt()", "(2 * totals[1]).sqrt()", "the gradient norm"),
        ("updates", "step.lr * rule[0]", "1.01 * step.lr * rule[0]", "the update of `norm."),
        ("updates", 'beta1=options["betas"][0]', "beta1=0.8", "the update of"),
        ("optimizer", "self._model.zero_grads()", "pass", "the gradient of"),
        (
            "model",
            "share.boxes, weights)",
            "share.boxes, weights); weights += self._mesh.rank",
            "the ranks start with",
        ),
    ],
)
def test_an_edited_runtime(copied, edited, checked, file, old, new, title):
    assert_blames(checked(edited(copied, f"runtime/{file}.py", old, new)), title)


def test_a_value_that_is_not_finite(split, edited, checked):
    report = checked(edited(split, "blocks.py", "F.gelu(up_out)", "up_out.log()"))
    assert_blames(report, "the output of `blocks.0`")
    assert "not finite" in report.fault.note


def test_a_crash(split, edited, checked):
    report = checked(edited(split, "blocks.py", "F.gelu(up_out)", "up_out * (1 / (1 - tp.index))"))
    assert_blames(report, "the program crashed on rank 1", ("blocks.py", "1 - tp.index"))
    assert "ZeroDivisionError" in report.fault.note


def test_a_rank_that_dies(split, edited, checked):
    report = checked(edited(split, "blocks.py", "F.gelu(up_out)", "__import__('os')._exit(3)"))
    assert_blames(report, "the program crashed: rank")


def test_a_hang(piped, edited, checked):
    change = "self.model.sum_tied(self.tied)", "pass"
    report = checked(edited(piped, "stages/stage_0.py", *change), timeout=5)
    assert_blames(report, "the program hangs", ("runtime/model.py", "all_reduce"))
    assert "ranks that got there: 0" in report.fault.note
