import json
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.bytecode import compile_folder
from tests.support.ranks import RankFailure, run_program, run_ranks, torchrun

both_backends = pytest.mark.parametrize("strict", [True, False], ids=["strict", "gloo"])

TRAIN = """
import sys
import torch
import torch.distributed as dist
from runtime.optimizer import NAME, Optimizer

if __name__ == "__main__":
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    optimizer = Optimizer()
    work = dist.all_reduce(total, async_op=True)
    if "late" in sys.argv:
        optimizer.step()
    work.wait()
    optimizer.step()
    if dist.get_rank() == 0:
        print(NAME, total.item(), *sys.argv[1:])
    dist.destroy_process_group()
    sys.exit(0)
"""


def write_program(out, name="first"):
    (out / "runtime").mkdir(parents=True)
    (out / "runtime/optimizer.py").write_text(
        f"NAME = {name!r}\nclass Optimizer:\n    def step(self): pass\n"
    )
    (out / "train.py").write_text(TRAIN)
    (out / "manifest.json").write_text(json.dumps({"world_size": 2}))
    return out


def test_ranks_get_the_launchers_environment_and_return_tensors():
    def rank(offset):
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        return torch.tensor([int(os.environ[name]) for name in names]) + offset

    results = run_ranks(3, rank, 10)
    assert [result.tolist() for result in results] == [[r, r, 13, 13] for r in (10, 11, 12)]


def test_ranks_can_train_after_the_parent_has():
    def train():
        weight = torch.ones(256, 256, requires_grad=True)
        (weight @ weight).sum().backward()
        torch.optim.SGD([weight], lr=1).step()
        return weight[0, 0].item()

    assert [train(), *run_ranks(2, train)] == [-511] * 3


@both_backends
def test_the_first_real_failure_is_reported_and_the_rest_are_killed(strict, tmp_path):
    def rank():
        (tmp_path / str(os.getpid())).touch()
        dist.init_process_group("gloo")
        try:
            dist.barrier()
            if dist.get_rank() == 2:
                print("about to fail")
                raise ValueError("the cause")
            if dist.get_rank() == 1:
                time.sleep(1000)
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()  # on gloo, this fails rank 0 before rank 2 has reported

    with pytest.raises(RankFailure, match="ValueError: the cause") as caught:
        run_ranks(3, rank, strict=strict)
    assert (caught.value.rank, caught.value.status) == (2, 1)
    assert "about to fail" in caught.value.output
    for pid in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.name), 0)


def test_an_exit_status_comes_with_the_message_of_a_slower_rank():
    def rank():
        if os.environ["RANK"] == "0":
            time.sleep(0.2)
            print("error: bad input", file=sys.stderr)
        sys.exit(2)

    with pytest.raises(RankFailure) as caught:
        run_ranks(2, rank)
    assert (caught.value.status, caught.value.output) == (2, "error: bad input\n")


@both_backends
def test_a_killed_rank_is_named(strict):
    def rank():
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1))

    with pytest.raises(RankFailure) as caught:
        run_ranks(2, rank, strict=strict)
    assert (caught.value.rank, caught.value.status) == (1, -signal.SIGKILL)


def test_a_hang_outside_communication_times_out():
    with pytest.raises(RankFailure, match=r"timed out after 0.5 s\n  rank 0 is running"):
        run_ranks(1, time.sleep, 1000, timeout=0.5)


@both_backends
def test_each_program_runs_as_main_with_its_own_modules(strict, tmp_path, capsys):
    for name in ("first", "second"):
        run_program(write_program(tmp_path / name, name), "--flag", 3, strict=strict)
        assert capsys.readouterr().out.endswith(f"{name} 4.0 --device cpu --flag 3\n")


def test_shared_bytecode_keeps_each_files_own_path_and_follows_edits(tmp_path):
    def load(name, result):
        path = tmp_path / name
        path.write_text(f"def f():\n    return {result}\n")
        names = {}
        exec(compile_folder(tmp_path)[str(path), path.read_bytes()], names)  # noqa: S102
        return names["f"](), names["f"].__code__.co_filename

    (tmp_path / "broken.py").write_text("def")
    for name, result in [("a.py", 1), ("b.py", 1), ("a.py", 2)]:
        assert load(name, result) == (result, str(tmp_path / name))


def test_around_wraps_the_program_in_each_rank(tmp_path):
    out = write_program(tmp_path)
    (out / "train.py").write_text(TRAIN.replace("sys.exit(0)", ""))
    assert run_program(out, around=lambda train: train()["total"].item()) == [4, 4]


def test_a_programs_step_ends_at_its_optimizer(tmp_path):
    with pytest.raises(RankFailure, match=r"never waited for all_reduce.* at train.py:12"):
        run_program(write_program(tmp_path), "late")


def test_torchrun_launches_the_compiled_number_of_ranks(tmp_path):
    launch = torchrun(write_program(tmp_path), "--flag")
    assert launch.returncode == 0, launch.stderr
    assert "first 4.0 --flag" in launch.stdout
