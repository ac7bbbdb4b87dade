"""The TrainJob, for Kubeflow Trainer 2.2 or later."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from shardwright.backends.launch.job import Job, one_line
from shardwright.ir.diagnostics import UserError

_LONGEST_NAME = 40
"""A pod's name has at most 63 characters, and adds its indices and a suffix to the job's."""
_NODE = "node"
"""What Trainer's torch runtimes call their job and its container."""
_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
_PLAIN = re.compile(r"(?i)(?!(y|n|yes|no|on|off|true|false|null)\Z)[a-z/][-a-z0-9./]*")


@dataclass(frozen=True, kw_only=True)
class Kubeflow:
    """The keys of `launch.kubeflow`."""

    runtime: str
    namespace: str | None
    image: str | None
    claim: str | None
    mount: str
    program: str | None
    args: Sequence[str]
    grace_seconds: int | None


def emit_train_job(job: Job, kubeflow: Kubeflow) -> str:
    name = _label(job.name)
    mount = one_line(kubeflow.mount, "launch.kubeflow.mount")
    if not mount.startswith("/"):
        raise UserError(
            f"`launch.kubeflow.mount` must be an absolute path in the container, not `{mount}`",
            key="launch.kubeflow.mount",
        )
    program = posixpath.join(mount, one_line(kubeflow.program or name, "launch.kubeflow.program"))
    metadata = {"name": name}
    if kubeflow.namespace is not None:
        metadata["namespace"] = _name(kubeflow.namespace, "launch.kubeflow.namespace")
    train_job = {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": metadata,
        "spec": {
            "runtimeRef": {"name": _name(kubeflow.runtime, "launch.kubeflow.runtime")},
            "trainer": _trainer(job, kubeflow, program),
            "runtimePatches": [_pod_patch(kubeflow)],
        },
    }
    return (
        f"# Trains on {job}, or carries on from the newest checkpoint.\n"
        "# Copy the program's folder to where `command` expects it, then:\n"
        "#\n"
        "#   kubectl apply -f launch/trainjob.yaml\n"
        "#\n"
    ) + yaml.dump(train_job, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**16)


def _trainer(job: Job, kubeflow: Kubeflow, program: str) -> dict[str, Any]:
    trainer: dict[str, Any] = {"numNodes": job.nodes, "numProcPerNode": job.ranks_per_node}
    if kubeflow.image is not None:
        trainer["image"] = one_line(kubeflow.image, "launch.kubeflow.image")
    # Trainer tells torchrun the sizes and the addresses through the environment.
    trainer["command"] = ["torchrun", _unexpanded(posixpath.join(program, "train.py"))]
    if args := [*(["--device", "cuda"] if job.on_gpus else []), *kubeflow.args]:
        trainer["args"] = list(map(_unexpanded, args))
    if kubeflow.grace_seconds is not None:
        timeout = str(kubeflow.grace_seconds)
        trainer["env"] = [{"name": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "value": timeout}]
    ranks = str(job.ranks_per_node)
    trainer["resourcesPerNode"] = (
        {"limits": {"nvidia.com/gpu": ranks}} if job.on_gpus else {"requests": {"cpu": ranks}}
    )
    return trainer


def _pod_patch(kubeflow: Kubeflow) -> dict[str, Any]:
    # NCCL needs more shared memory than the 64 MB that a container has.
    volumes: list[Any] = [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
    mounts = [{"name": "shared-memory", "mountPath": "/dev/shm"}]
    if kubeflow.claim is not None:
        claim = {"claimName": _name(kubeflow.claim, "launch.kubeflow.claim")}
        volumes.append({"name": "workspace", "persistentVolumeClaim": claim})
        mounts.append({"name": "workspace", "mountPath": kubeflow.mount})
    container = {"name": _NODE, "volumeMounts": mounts}
    pod: dict[str, Any] = {"volumes": volumes, "containers": [container]}
    if kubeflow.grace_seconds is not None:
        pod["terminationGracePeriodSeconds"] = kubeflow.grace_seconds
    job = {"name": _NODE, "template": {"spec": {"template": {"spec": pod}}}}
    return {
        "manager": "shardwright",
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [job]}}},
    }


def _label(name: str) -> str:
    """The nearest name that Kubernetes takes for a job."""
    label = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return (label if label[:1].isalpha() else f"train-{label}")[:_LONGEST_NAME].rstrip("-")


def _name(name: str, key: str) -> str:
    if not _NAME.fullmatch(name):
        help = "use lower-case letters, digits, `-` and `.`"
        raise UserError(f"`{key}` must be a Kubernetes name, not {name!r}", key=key, help=help)
    return name


def _unexpanded(word: str) -> str:
    """In a command, Kubernetes replaces `$(NAME)` with a variable and `$$` with `$`."""
    return word.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Quotes all text but plain words, since Kubernetes reads `1e3` and `y` unlike PyYAML."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if _PLAIN.fullmatch(data) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
