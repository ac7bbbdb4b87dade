"""The files that start a program on a cluster: a Slurm batch script and a Kubeflow TrainJob."""

from shardwright.backends.launch.job import Job, ranks_per_node
from shardwright.backends.launch.kubeflow import Kubeflow, emit_train_job
from shardwright.backends.launch.slurm import Slurm, emit_batch_script

__all__ = ["BATCH_SCRIPT", "TRAIN_JOB", "Job", "Kubeflow", "Slurm", "emit_launch", "ranks_per_node"]

BATCH_SCRIPT = "launch/train.sbatch"
TRAIN_JOB = "launch/trainjob.yaml"


def emit_launch(job: Job, slurm: Slurm, kubeflow: Kubeflow) -> dict[str, str]:
    """Each file by its path in the program. None says where the program is now, as it may move."""
    return {BATCH_SCRIPT: emit_batch_script(job, slurm), TRAIN_JOB: emit_train_job(job, kubeflow)}
