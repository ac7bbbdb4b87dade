"""The dry run reaches every CUDA branch of the runtime. A new one needs a case here."""

from pathlib import Path

from shardwright.backends import runtime
from tests.cuda_dry.branches import cuda_lines
from tests.cuda_dry.dry import in_a_rank, observe
from tests.cuda_dry.test_around_steps import SCENES, choosing_a_device, play
from tests.cuda_dry.test_attention import both_ways
from tests.cuda_dry.test_steps import compile_model

RUNTIME = Path(runtime.__file__).parent
STEPS = [
    ("gpt2", "precision=bf16 zero=3 optimizer=nvme params=nvme activations=cpu"),
    ("llama", "precision=bf16 zero=2 sequence=true optimizer=cpu"),
    ("mixtral", "precision=bf16"),
]


def test_every_cuda_branch_is_reached(program, tmp_path):
    seen = [play(scene, program) for scene in SCENES]
    seen.append(in_a_rank(program, lambda rules: both_ways(9, rules))[1])
    for number, (model, settings) in enumerate(STEPS):
        out = compile_model(tmp_path / str(number), model, settings)
        seen += [observe(out, rank) for rank in (0, 7)]
    lines = cuda_lines(RUNTIME)
    missed = lines.difference(*(each.lines for each in seen))
    print(f"{len(lines) - len(missed)} of {len(lines)} statements in CUDA branches are reached")
    assert not missed, "not reached: " + " ".join(f"{file}:{n}" for file, n in sorted(missed))


def test_a_branch_that_is_not_taken_is_missed(program):
    path = program / "runtime/launch.py"
    start = len(path.read_text().splitlines())
    branch = "def added(x):\n if not x.is_cuda:\n  return 0\n return 1\n"
    path.write_text(path.read_text() + branch)
    missed = cuda_lines(program / "runtime") - play(choosing_a_device, program).lines
    assert {line - start for file, line in missed if file == "launch.py" and line > start} == {2, 4}
