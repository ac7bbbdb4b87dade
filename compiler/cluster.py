"""The job that a program asks a cluster for."""

from collections.abc import Iterator

from shardwright.backends.launch import Job, Kubeflow, Slurm, emit_launch
from shardwright.backends.launch.job import one_line
from shardwright.compiler.config import Config
from shardwright.ir.strategy import Strategy


def describe_job(config: Config, model_name: str, strategy: Strategy) -> Job:
    if config.launch.name is not None:
        return Job.of(one_line(config.launch.name, "launch.name"), strategy)
    name = "".join(filter(str.isprintable, model_name.rpartition("/")[2]))
    return Job.of(name or "train", strategy)


def launch_files(config: Config, job: Job) -> dict[str, str]:
    launch = config.launch
    return emit_launch(job, Slurm(**vars(launch.slurm)), Kubeflow(**vars(launch.kubeflow)))


def job_warnings(job: Job) -> Iterator[str]:
    if job.ranks_per_node > job.devices_per_node:
        yield (
            f"a tensor group stays within a node, so each node needs {job.ranks_per_node} devices; "
            "set cluster.devices_per_node to what yours have"
        )
    elif job.nodes > 1 and job.ranks_per_node < job.devices_per_node:
        yield (
            f"nodes get equal numbers of whole tensor groups, so each uses {job.ranks_per_node} "
            f"of its {job.devices_per_node} devices"
        )
