"""The batch script and the TrainJob. tests/acceptance runs them under Slurm and the schema."""

import os
import shlex
import subprocess

import pytest
import yaml

from shardwright.backends.launch import BATCH_SCRIPT, TRAIN_JOB, Job
from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.launch import check_ranks
from shardwright.compiler.budget.trials import fullest_node
from shardwright.compiler.cluster import describe_job, job_warnings, launch_files
from shardwright.compiler.config import load_configs
from shardwright.compiler.strategy.mesh import resolve_mesh
from shardwright.compiler.strategy.settings import Settings
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Mesh, Strategy

AWKWARD = """a b'c"d $(touch ran) `touch ran`; #é @nodes@"""


def load(*overrides, **launch):
    return load_configs({"model": {"spec": "gpt"}, "launch": launch}, overrides)[0]


def files(dp=16, device="cuda", **launch):
    config = load(**launch).config
    strategy = Strategy(mesh=Mesh.of(dp=dp), device=device)
    return launch_files(config, describe_job(config, "Org/Net_1.5B", strategy))


def directives(**arguments):
    lines = files(**arguments)[BATCH_SCRIPT].splitlines()
    return {shlex.split(line[8:])[0] for line in lines if line.startswith("#SBATCH ")}


@pytest.mark.parametrize(
    ("sizes", "nodes", "ranks", "warnings"),
    [
        ({"dp": 2}, 1, 2, 0),
        ({"dp": 16, "tp": 8, "pp": 35}, 560, 8, 0),
        ({"dp": 4, "tp": 3}, 2, 6, 1),
        ({"dp": 2, "tp": 16}, 2, 16, 1),
        ({"dp": 11}, 11, 1, 1),
    ],
)
def test_nodes_hold_equal_numbers_of_whole_tensor_groups(sizes, nodes, ranks, warnings):
    job = Job.of("job", Strategy(mesh=Mesh.of(**sizes)))
    assert (job.nodes, job.ranks_per_node, len(list(job_warnings(job)))) == (nodes, ranks, warnings)


def test_the_host_budget_counts_the_ranks_that_the_job_puts_on_a_node():
    assert fullest_node([1], Strategy(mesh=Mesh.of(tp=16))) == 16
    assert fullest_node([0, 1], Strategy(mesh=Mesh.of(pp=2, dp=2, tp=3))) == 6


def test_a_tensor_group_must_fit_in_a_node_whose_size_is_given():
    wide = load("parallel.tp=16")
    (again,) = load_configs(yaml.safe_load(wide.to_yaml()))
    assert resolve_mesh(Settings(again, [])).size("tp") == 16
    with pytest.raises(UserError, match="group of 16 ranks does not fit in a node of 8"):
        resolve_mesh(Settings(wide.with_overrides(["cluster.devices_per_node=8"]), []))


def test_a_launch_that_divides_a_tensor_group_is_refused(monkeypatch, out):
    layout = {"mesh": [["dp", 3], ["tp", 2]]}
    monkeypatch.setenv("WORLD_SIZE", "6")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    check_ranks(layout, out)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(UsageError, match="group of 2 ranks would span nodes"):
        check_ranks(layout, out)


def test_what_slurm_is_asked_for():
    always = {"--job-name=Net_1.5B", "--ntasks-per-node=1", "--open-mode=append"}
    assert directives(slurm={"account": AWKWARD, "time": "2-00:00:00"}) - always == {
        *(f"--account={AWKWARD}", "--time=2-00:00:00", "--signal=B:USR1@120"),
        *("--nodes=2", "--gres=gpu:8", "--exclusive", "--mem=0"),
    }
    assert directives(dp=2, slurm={"time": "1:30", "requeue": True}) - always == {
        *("--time=1:30", "--signal=B:USR1@45", "--requeue"),
        *("--nodes=1", "--gres=gpu:2", "--cpus-per-task=8"),
    }
    options = {"gpus_per_node": "h100:8", "--cpus-per-task": 96, "open-mode": None}
    assert directives(slurm={"options": options, "notice_seconds": 600}) ^ always == {
        *("--nodes=2", "--gpus-per-node=h100:8", "--cpus-per-task=96"),
        *("--signal=B:USR1@600", "--open-mode=append"),
    }


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"name": "a\necho b"}, "on one line"),
        ({"slurm": {"partition": "a\necho b"}}, "on one line"),
        ({"slurm": {"options": {"comment": "a\recho b"}}}, "on one line"),
        ({"slurm": {"options": {"a\necho b": 1}}}, "not the name of an option"),
        ({"slurm": {"options": {"nodes": 3}}}, "follows from `parallel`"),
        ({"slurm": {"time": "2h"}}, "as Slurm writes it"),
        ({"slurm": {"time": "0-1", "notice_seconds": 3600}}, "the whole time"),
        ({"kubeflow": {"claim": "My Data"}}, "a Kubernetes name"),
        ({"kubeflow": {"mount": "data"}}, "an absolute path"),
    ],
)
def test_what_a_scheduler_would_misread_is_refused(launch, message):
    with pytest.raises(UserError, match=message):
        files(**launch)


def test_a_copy_of_the_script_finds_the_program_and_passes_its_arguments_on(tmp_path):
    program = tmp_path / AWKWARD
    (program / "launch").mkdir(parents=True)
    (program / "train.py").touch()
    (program / "layout.json").touch()
    stand_ins = {
        "scontrol": 'printf "   Command=%s\\n" "$SUBMITTED"',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "torchrun": 'printf "%s\\n" "$PREPARED" "$@"; exit 7',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    setup = "export PREPARED=\\${SLURM_JOB_ID}-$#\r\ncd /\r\n"
    (tmp_path / "copy").write_text(files(name=AWKWARD, slurm={"setup": setup})[BATCH_SCRIPT])
    environment = {
        "PATH": f"{tmp_path}:{os.defpath}",
        "SLURM_JOB_ID": "41",
        "SUBMITTED": f"{program / BATCH_SCRIPT} --run-dir {AWKWARD}",
    }
    command = ["bash", "copy", "--run-dir", AWKWARD]
    job = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)
    words = job.stdout.decode().splitlines()
    assert (job.returncode, job.stderr) == (7, b"")
    assert words[:4] == ["41-0", "--nnodes=2", "--nproc-per-node=8", "--max-restarts=3"]
    assert words[-5:] == [str(program / "train.py"), "--device", "cuda", "--run-dir", AWKWARD]
    assert not (tmp_path / "ran").exists()


def test_the_train_job_has_the_compiled_size_and_keeps_text_as_text():
    args = ["1e3", "y", "a: b\nc", "$(HOME)"]
    text = files(kubeflow={"program": "my runs/é #1", "args": args})[TRAIN_JOB]
    job = yaml.safe_load(text)
    assert job["metadata"] == {"name": "net-1-5b"}
    assert job["spec"]["trainer"] == {
        "numNodes": 2,
        "numProcPerNode": 8,
        "command": ["torchrun", "/workspace/my runs/é #1/train.py"],
        "args": ["--device", "cuda", *args[:3], "$$(HOME)"],
        "resourcesPerNode": {"limits": {"nvidia.com/gpu": "8"}},
    }
    assert '- "1e3"\n' in text and '- "y"\n' in text
