"""Settings that follow from others: the batch's arithmetic, and what an override turns off."""

from dataclasses import replace

from shardwright.backends.runtime.kinds import REPLACES
from shardwright.compiler.config.keys import fold
from shardwright.compiler.config.nodes import Node
from shardwright.compiler.config.schema import Config

_ACCUMULATION = "train.accumulation_steps"


def without_overruled(tree: Node, defaults: Node) -> Node:
    """Drops what the files say about anything that the command line has replaced."""

    def source(key: str) -> str:
        node = tree.find(key)
        return node.origin.source if node else "default"

    def value(key: str) -> object:
        node = tree.find(key)
        return fold(str(node.value)) if node and node.value is not None else None

    idle = [
        f"{key.rpartition('.')[0]}.{sibling}"
        for key, sibling in REPLACES.items()
        if source(key) == "command line"
    ]
    if source("train.precision") == "command line":
        if value("train.reduce_precision") in {"bf16", "fp16"} - {value("train.precision")}:
            idle.append("train.reduce_precision")
        if value("train.precision") != "fp16" and (scale := tree.find("train.loss_scale")):
            idle += [f"train.loss_scale.{name}" for name, _ in scale.children()]
    sizes = {source("train.micro_batch"), source("train.global_batch")}
    if "command line" in sizes and "default" not in sizes and value("train.global_batch"):
        idle.append(_ACCUMULATION)
    for key in idle:
        if source(key) == "file" and (default := defaults.find(key)):
            tree = tree.replaced(key, default)
    return tree


def with_micro_batch(config: Config, tree: Node) -> Config:
    """The global batch and the accumulation steps give the micro-batch, if it is left out."""
    train, given = config.train, tree.find("train.micro_batch")
    if not (train.global_batch and train.accumulation_steps) or (given and given.is_set()):
        return config
    # A remainder is reported with the mesh, where a strategy has had its say on dp.
    size = max(1, train.global_batch // (train.accumulation_steps * config.parallel.dp))
    return replace(config, train=replace(train, micro_batch=size))
