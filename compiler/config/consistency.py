"""Settings that contradict each other, or that a chosen mode would ignore."""

from shardwright.backends.runtime.modes import USED_ONLY_BY
from shardwright.compiler.config.keys import default_of, either, value_of
from shardwright.compiler.config.nodes import Node
from shardwright.compiler.config.schema import Config
from shardwright.ir.diagnostics import UserError

MODEL_SOURCES = {
    "model.hf": ("model.pretrained", "model.config", "model.weights"),
    "model.spec": ("model.args", "model.weights"),
    "model.module": ("model.weights",),
}
"""Each way to name a model, with the settings that go with it."""

_INSTEAD = {
    ("model.args", "model.hf"): "change a Hugging Face model with `model.config`",
    ("model.args", "model.module"): "give a module's arguments beside its `_target_`",
    ("model.config", "model.spec"): "give the model's arguments in `model.args`",
    ("model.config", "model.module"): "give a module's arguments beside its `_target_`",
}


def without_replaced_model(before: Node, after: Node, defaults: Node) -> Node:
    """If a layer names a model in a new way, drops the earlier model and what was said of it.

    What the layer itself says stays, so that `check_consistency` can object to it.
    """

    def sources(tree: Node) -> set[str]:
        return {key for key in MODEL_SOURCES if (n := tree.find(key)) and n.value is not None}

    if sources(after) - sources(before):
        for source in sources(before):
            for key in (source, *MODEL_SOURCES[source]):
                if after.find(key) is before.find(key):
                    after = after.replaced(key, defaults.find(key))
    return after


def check_consistency(config: Config, tree: Node) -> None:
    def changed(key: str) -> bool:
        return value_of(config, key) != default_of(key)

    def error(message: str, *keys: str, help: str) -> UserError:
        places = [node.origin.at for key in keys if (node := tree.find(key)) and node.origin.at]
        return UserError(message, at=places, key=keys[0], help=help)

    sources = [key for key in MODEL_SOURCES if changed(key)]
    if not sources:
        help = "set one of `model.hf`, `model.spec` and `model.module`"
        raise error("the config names no model", "model", help=help)
    source, *others = sources
    if others:
        message = f"`{source}` and `{others[0]}` both name a model"
        raise error(message, source, others[0], help="keep one of them")
    for settings in MODEL_SOURCES.values():
        for key in settings:
            if changed(key) and key not in MODEL_SOURCES[source]:
                help = _INSTEAD.get((key, source), "leave it out")
                raise error(f"`{key}` has no effect with `{source}`", key, source, help=help)

    for name, (other, values) in USED_ONLY_BY.items():
        key, mode = f"optimizer.{name}", f"optimizer.{other}"
        if changed(key) and value_of(config, mode) not in values:
            message = f"`{key}` has no effect with `{mode}={value_of(config, mode)}`"
            help = f"set `{mode}` to {either(values)}, or remove the setting (`~{key}`)"
            raise error(message, key, mode, help=help)

    warmups = ("optimizer.warmup_steps", "optimizer.warmup_ratio")
    if all(map(changed, warmups)):
        raise error("the warm-up is set twice", *warmups, help="keep one of them")
    lr, min_lr = config.optimizer.lr, config.optimizer.min_lr
    if min_lr > lr:
        message = f"`optimizer.min_lr` ({min_lr}) is above `optimizer.lr` ({lr})"
        raise error(message, "optimizer.min_lr", "optimizer.lr", help="lower `optimizer.min_lr`")
