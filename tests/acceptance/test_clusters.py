"""One program on two nodes: under two torchrun agents, under Slurm, and as a TrainJob."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from shardwright.backends.launch import BATCH_SCRIPT, TRAIN_JOB
from shardwright.compiler import compile_program
from tests.acceptance.slurm import PROGRAMS, free_port, slurm_cluster, started, wait_until
from tests.support.ranks import HOST, LOOPBACK, run_program

STEPS = 80
AWKWARD = """é's "job" \\ #1 $HOME"""

VALIDATE = """
import json, sys
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob
job = json.load(sys.stdin)
assert TrainerV1alpha1TrainJob.from_dict(job).to_dict() == job, "the schema drops a field"
"""


def compile_for_two_nodes(out, *overrides, ranks=1, **launch):
    config = {
        "model": {"spec": "gpt", "args": {"layers": 1, "hidden": 16, "heads": 2, "vocab": 256}},
        "parallel": {"dp": 2, "tp": ranks, "zero": 3},
        "train": {"steps": STEPS, "seq_len": 16},
        "checkpoint": {"every": 20},
        "cluster": {"devices_per_node": ranks, "device": "cpu"},
        "launch": launch,
    }
    return compile_program(config, [*overrides, f"out={out}"]).out


def losses(run):
    path = run / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(line["step"], line["loss"]) for line in map(json.loads, lines)]


def unbroken(out, *flags):
    run_program(out, "--run-dir", str(out / "unbroken"), *flags, strict=False, timeout=600)
    return losses(out / "unbroken")


def has_checkpoint(run):
    return any(re.fullmatch(r"step-\d+", path.name) for path in run.glob("checkpoints/*"))


@contextlib.contextmanager
def agents(commands, log):
    """torchrun on each node, from its arguments and its variables."""
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "PET_LOCAL_ADDR": HOST}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started([*torchrun, *words], log, env=environment | variables))
            for words, variables in commands
        ]


def test_two_agents_finish_after_a_worker_is_killed(out, tmp_path):
    compile_for_two_nodes(out, ranks=2)
    arguments = [
        *("--nnodes=2", "--nproc-per-node=2", "--max-restarts=3", "--rdzv-backend=c10d"),
        *(f"--rdzv-endpoint={HOST}:{free_port()}", str(out / "train.py")),
    ]
    node, log = (arguments, {}), tmp_path / "log"
    with agents([node, node], log) as nodes:
        wait_until(lambda: has_checkpoint(out / "run"))
        workers = subprocess.check_output(["pgrep", "-P", str(nodes[1].pid)]).split()
        os.kill(int(workers[-1]), signal.SIGKILL)
        assert len(losses(out / "run")) < STEPS
        assert [each.wait(300) for each in nodes] == [0, 0], log.read_text()
    assert "Resum" in log.read_text()
    assert losses(out / "run") == unbroken(out)


@pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason="needs Slurm's daemons and munge")
def test_the_batch_script_saves_before_the_limit_and_carries_on(tmp_path, tmp_path_factory):
    options = {"comment": AWKWARD, "output": "job.log"}
    settings = {"partition": "batch", "account": "lab", "time": "1:00:00", "requeue": True}
    settings |= {"setup": ['echo "set up, with $# arguments"'], "options": options}
    compiled = compile_for_two_nodes(tmp_path / "out", name=AWKWARD, slurm=settings)
    out, run = compiled.rename(tmp_path / "déplacé ici"), tmp_path / "my run"
    flags = ["--run-dir", run.name, "train.steps=1e6", "checkpoint.every=null"]

    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        job = slurm("sbatch", "--parsable", f"{out.name}/{BATCH_SCRIPT}", *flags, cwd=tmp_path)

        def described():
            return slurm("scontrol", "show", "job", job)

        def log():
            return (tmp_path / "job.log").read_text()

        for field in (f"JobName={AWKWARD}\n", f"Comment={AWKWARD}", "Account=lab", "NumNodes=2"):
            assert field in described()
        wait_until(lambda: losses(run) or "JobState=FAILED" in described())
        assert losses(run), log()

        # The limit is now so near that Slurm gives its notice.
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=3")
        wait_until(lambda: "Restarts=1" in described() or "JobState=FAILED" in described())
        stopped = len(losses(run))
        assert "Restarts=1" in described(), log()
        assert [path.name for path in run.glob("checkpoints/step-*")] == [f"step-{stopped}"]

        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        wait_until(lambda: len(losses(run)) > stopped or "JobState=FAILED" in described())
        (run / "STOP").touch()
        wait_until(lambda: re.search("JobState=(COMPLETED|FAILED)", described()))
        assert "JobState=COMPLETED" in described(), log()

    assert log().count("set up, with 0 arguments") == 2
    assert "Traceback" not in log()
    assert len(losses(run)) > stopped
    assert losses(run) == unbroken(out, f"train.steps={len(losses(run))}", flags[-1])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_train_job_fits_the_published_schema(out, device):
    python = os.environ.get("PEERS_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import kubeflow_trainer_api"], check=False).returncode:
        pytest.skip("needs kubeflow-trainer-api in PEERS_PYTHON")
    everything = {"namespace": "lab", "image": "lab/torch:1", "args": ["1e3"], "grace_seconds": 99}
    kubeflow = everything if device == "cuda" else {}
    compile_for_two_nodes(out, f"cluster.device={device}", kubeflow=kubeflow)
    text = json.dumps(yaml.safe_load(Path(out, TRAIN_JOB).read_text()))

    def is_valid(text):
        command = [python, "-c", VALIDATE]
        return subprocess.run(command, input=text, text=True, check=False).returncode == 0

    assert is_valid(text)
    assert not is_valid(text.replace("volumeMounts", "mounts"))


def test_the_train_jobs_command_trains_with_the_variables_that_trainer_sets(out, tmp_path):
    kubeflow = {"mount": str(tmp_path), "program": out.name, "args": ["--stop-after", "3"]}
    compile_for_two_nodes(out, kubeflow=kubeflow)
    trainer = yaml.safe_load((out / TRAIN_JOB).read_text())["spec"]["trainer"]
    variables = {
        "PET_NNODES": str(trainer["numNodes"]),
        "PET_NPROC_PER_NODE": str(trainer["numProcPerNode"]),
        "PET_MASTER_ADDR": HOST,
        "PET_MASTER_PORT": str(free_port()),
    }
    words, log = trainer["command"][1:] + trainer["args"], tmp_path / "log"
    with agents([(words, variables | {"PET_NODE_RANK": rank}) for rank in "01"], log) as nodes:
        assert [each.wait(200) for each in nodes] == [0, 0], log.read_text()
    assert losses(out / "run") == unbroken(out, "--stop-after=3")
