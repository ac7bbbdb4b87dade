"""Parallelism and recompute."""

import math

from shardwright.compiler.importers.megatron.flags import choose, copy, is_on, spelled
from shardwright.compiler.importers.translation import REQUIRED, Translation, Verdict, count, whole

TENSOR_RANKS = ("--tensor-model-parallel-size", "--model-parallel-size")
_CONTEXT_RANKS = "--context-parallel-size"
_SHARDING = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


def translate_layout(source: Translation, nodes: int | None, per_node: int | None) -> None:
    tp = copy(source, spelled(source, *TENSOR_RANKS), "parallel.tp", count, 1)
    pp = copy(source, "--pipeline-model-parallel-size", "parallel.pp", count, 1)
    cp = copy(source, _CONTEXT_RANKS, "parallel.cp", count) if _CONTEXT_RANKS in source else 1

    if not (nodes and per_node and tp and pp and cp):
        source.record(Verdict.OPEN, "the world size", "the script does not fix it; set parallel.dp")
    elif (ranks := nodes * per_node) % (replica := math.prod((tp, pp, cp))):
        detail = f"its {ranks} ranks are not a multiple of the model's {replica}; set parallel.dp"
        source.record(Verdict.OPEN, "the world size", detail)
    else:
        source.put("parallel.dp", ranks // replica, "the world size", note=f"of {ranks} ranks")
        source.put("cluster.devices_per_node", per_node, "the world size")

    if is_on(source, name := "--sequence-parallel") and tp != 1:
        source.put("parallel.sequence", True, name)
    else:
        source.skip("Megatron-LM drops it with one tensor rank", name)
    _translate_chunks(source, pp)
    _translate_sharding(source)
    _translate_recompute(source)


def _translate_chunks(source: Translation, stages: int | None) -> None:
    per_chunk = "--num-layers-per-virtual-pipeline-stage"
    name = spelled(source, per_chunk, "--num-virtual-stages-per-pipeline-rank")
    if name not in source or stages == 1:
        source.skip("there is no pipeline", name)
        return
    chunks, layers = source.get(name, count), source.get("--num-layers", count)
    if name == per_chunk:
        if chunks and layers and stages and layers % (chunks * stages):
            message = f"{layers} layers do not divide into {stages} stages of chunks of {chunks}"
            raise source.error(message, name)
        chunks = layers // (chunks * stages) if chunks and layers and stages else None
    source.put("parallel.schedule", "1f1b" if chunks == 1 else "interleaved", name)
    if chunks:
        source.put("parallel.chunks", chunks, name)
    else:
        source.leave(name, "parallel.chunks", REQUIRED)


def _translate_sharding(source: Translation) -> None:
    key, optimizer = "parallel.zero", "--use-distributed-optimizer"
    fsdp = spelled(source, "--use-megatron-fsdp", "--use-custom-fsdp")
    if is_on(source, name := "--use-torch-fsdp2"):
        source.put(key, 3, name, optimizer)
    elif is_on(source, fsdp):
        name = "--data-parallel-sharding-strategy"
        choose(source, name, key, _SHARDING, "optim_grads_params")
        source.skip(f"see {name}", fsdp, optimizer)
    elif (name := "--zero-stage") in source:
        copy(source, name, key, whole)
    else:
        source.put(key, int(is_on(source, optimizer)), optimizer)
    if is_on(source, name := spelled(source, "--optimizer-cpu-offload", "--cpu-optimizer")):
        source.put("memory.offload.optimizer", "cpu", name)


def _translate_recompute(source: Translation) -> None:
    key, granularity = "memory.recompute", "--recompute-granularity"
    if is_on(source, name := "--recompute-activations"):
        source.put(key, "selective", name, granularity)
    elif is_on(source, name := "--checkpoint-activations"):
        source.put(key, "full", name, granularity)
    elif granularity in source:
        choose(source, granularity, key, {"full": "full", "selective": "selective"}, "full")
    source.skip(
        "it changes no result; `full` is each layer on its own, and a strategy can name fewer",
        "--recompute-method",
        "--recompute-num-layers",
        "--recompute-modules",
        "--checkpoint-num-layers",
    )
