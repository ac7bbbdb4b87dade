"""Settings that follow from others: the batch's arithmetic, and what an override turns off."""

from dataclasses import replace

from shardwright.backends.runtime.kinds import REPLACES
from shardwright.backends.runtime.modes import USED_ONLY_BY
from shardwright.compiler.config.keys import fold
from shardwright.compiler.config.nodes import MISSING, Node
from shardwright.compiler.config.schema import Config
from shardwright.compiler.config.schema.optimizer import MUON_MOMENTUM

_ACCUMULATION = "train.accumulation_steps"
_ALTERNATIVES = [
    # Two ways to say one thing.
    *((key, f"{key.rpartition('.')[0]}.{sibling}") for key, sibling in REPLACES.items()),
    ("data.path", "data.dataset"),
    ("eval.path", "eval.dataset"),
    ("eval.fraction", "eval.dataset"),
]


def without_overruled(tree: Node, defaults: Node) -> Node:
    """Drops what the files say about anything that the command line has replaced."""
    return _reset(tree, defaults, _overruled(tree))


def without_overruled_blanks(tree: Node, defaults: Node) -> Node:
    """The same for `???` alone, which must go before references are resolved."""
    blanks = [key for key in _overruled(tree) if (n := tree.find(key)) and n.value == MISSING]
    return _reset(tree, defaults, blanks)


def _reset(tree: Node, defaults: Node, keys: list[str]) -> Node:
    for key in keys:
        node, default = tree.find(key), defaults.find(key)
        if node and default and node.origin.source == "file":
            tree = tree.replaced(key, default)
    return tree


def _overruled(tree: Node) -> list[str]:
    def source(key: str) -> str:
        node = tree.find(key)
        return node.origin.source if node else "default"

    def value(key: str) -> str | None:
        node = tree.find(key)
        return fold(str(node.value)) if node and node.value is not None else None

    def is_given(key: str) -> bool:
        return source(key) == "command line" and value(key) is not None

    idle = [other for pair in _ALTERNATIVES for key, other in (pair, pair[::-1]) if is_given(key)]
    for name, (mode, users) in USED_ONLY_BY.items():
        if is_given(key := f"optimizer.{mode}") and value(key) not in set(map(fold, users)):
            idle.append(f"optimizer.{name}")
    if is_given("data.dataset"):
        idle.append("data.weights")
    held_out = ("eval.path", "eval.fraction", "eval.dataset")
    if "command line" in map(source, held_out) and not any(map(value, held_out)):
        idle += ["eval.every", "eval.batches"]
    if is_given(key := "train.loss_scale.dynamic") and value(key) == "false":
        idle += [f"train.loss_scale.{name}" for name in ("window", "hysteresis", "min")]
    if source("train.precision") == "command line":
        if value("train.reduce_precision") in {"bf16", "fp16"} - {value("train.precision")}:
            idle.append("train.reduce_precision")
        if value("train.precision") != "fp16" and (scale := tree.find("train.loss_scale")):
            idle += [f"train.loss_scale.{name}" for name, _ in scale.children()]
    sizes = {source("train.micro_batch"), source("train.global_batch")}
    if "command line" in sizes and "default" not in sizes and value("train.global_batch"):
        idle.append(_ACCUMULATION)
    return idle


def with_momentum(config: Config, tree: Node) -> Config:
    """Left out, Muon's is that of `torch.optim.Muon`."""
    if config.optimizer.name != "muon" or ((n := tree.find("optimizer.momentum")) and n.is_set()):
        return config
    return replace(config, optimizer=replace(config.optimizer, momentum=MUON_MOMENTUM))


def with_micro_batch(config: Config, tree: Node) -> Config:
    """The global batch and the accumulation steps give the micro-batch, if it is left out."""
    train, given = config.train, tree.find("train.micro_batch")
    if not (train.global_batch and train.accumulation_steps) or (given and given.is_set()):
        return config
    # A remainder is reported with the mesh, where a strategy has had its say on dp.
    size = max(1, train.global_batch // (train.accumulation_steps * config.parallel.dp))
    return replace(config, train=replace(train, micro_batch=size))
