"""Settings that contradict each other, or that a chosen mode would ignore."""

from dataclasses import dataclass, fields

from shardwright.backends.runtime.modes import USED_ONLY_BY
from shardwright.compiler.config.keys import default_of, either, value_of
from shardwright.compiler.config.limits import TOKENS
from shardwright.compiler.config.nodes import Node
from shardwright.compiler.config.schema import Config
from shardwright.ir.diagnostics import Location, UserError

MODEL_SOURCES = {
    "model.hf": ("model.pretrained", "model.config", "model.weights"),
    "model.spec": ("model.args", "model.weights"),
    "model.module": ("model.weights",),
}
"""Each way to name a model, with the settings that go with it."""

_SPELLINGS = {
    "the warm-up": ("warmup_steps", "warmup_ratio"),
    "the warm-up's first rate": ("warmup_start_lr", "warmup_start_ratio"),
    "the lowest rate": ("min_lr", "min_lr_ratio"),
}

_HIDING = ("masked_lm", "seq2seq")
_ON_TOKENS = ("causal_lm", *_HIDING)
_IN_THE_DATASET = "do that in your Dataset"
_ONLY_FOR_TASKS = (
    # Settings, the tasks that they apply to, and what stands in for them under `custom`.
    ("data.mask_rate data.mask_span data.mask_token", _HIDING, _IN_THE_DATASET),
    ("train.decoder_seq_len data.target_field", ("seq2seq",), _IN_THE_DATASET),
    ("data.mask_documents data.chat_template", ("causal_lm",), _IN_THE_DATASET),
    ("train.balance_loss", ("causal_lm",), "add the term to the model's own loss"),
    ("train.z_loss", _ON_TOKENS, "add the term to the model's own loss"),
    ("data.path", _ON_TOKENS, "give the path to your Dataset, as an argument in `data.dataset`"),
    ("data.weights data.field data.pack data.end_of_text", _ON_TOKENS, _IN_THE_DATASET),
    ("data.tokenizer data.overlong", _ON_TOKENS, _IN_THE_DATASET),
    ("eval.path", _ON_TOKENS, "use `eval.dataset` or `eval.fraction`"),
    ("model.spec", _ON_TOKENS, "name a model with its own loss in `model.module` or `model.hf`"),
)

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
    """Checks the keys that no statement can set. `compiler/strategy` checks the others."""
    checks = _check_model, _check_task, _check_optimizer, _check_precision
    for check in (*checks, _check_recompute, _check_eval, _check_checkpoint, _check_size):
        check(_Given(config, tree))


@dataclass(frozen=True)
class _Given:
    config: Config
    tree: Node

    def changed(self, key: str) -> bool:
        return value_of(self.config, key) != default_of(key)

    def places(self, *keys: str) -> list[Location]:
        nodes = filter(None, map(self.tree.find, keys))
        return [node.origin.at for node in nodes if node.origin.at]

    def error(self, message: str, *keys: str, help: str) -> UserError:
        return UserError(message, at=self.places(*keys), key=keys[0], help=help)


def _check_model(given: _Given) -> None:
    sources = [key for key in MODEL_SOURCES if given.changed(key)]
    if not sources:
        help = "set one of `model.hf`, `model.spec` and `model.module`"
        raise given.error("the config names no model", "model", help=help)
    source, *others = sources
    if others:
        message = f"`{source}` and `{others[0]}` both name a model"
        raise given.error(message, source, others[0], help="keep one of them")
    for settings in MODEL_SOURCES.values():
        for key in settings:
            if given.changed(key) and key not in MODEL_SOURCES[source]:
                help = _INSTEAD.get((key, source), "leave it out")
                raise given.error(f"`{key}` has no effect with `{source}`", key, source, help=help)


def _check_task(given: _Given) -> None:
    task = given.config.model.task
    for keys, tasks, for_custom in _ONLY_FOR_TASKS:
        if task not in tasks and (key := next(filter(given.changed, keys.split()), None)):
            message = f"`{key}` does not apply to `model.task={task}`"
            help = f"set `model.task` to {either(tasks)}, or remove the setting (`~{key}`)"
            help = for_custom if task == "custom" else help
            raise given.error(message, key, "model.task", help=help)
    if task == "custom" and not given.changed("data.dataset"):
        help = "name it as in `data: {dataset: {_target_: pictures.Pictures}}`"
        raise given.error("`model.task=custom` needs your own Dataset", "model.task", help=help)


def _check_optimizer(given: _Given) -> None:
    for name, (other, values) in USED_ONLY_BY.items():
        key, mode = f"optimizer.{name}", f"optimizer.{other}"
        if given.changed(key) and value_of(given.config, mode) not in values:
            message = f"`{key}` has no effect with `{mode}={value_of(given.config, mode)}`"
            help = f"set `{mode}` to {either(values)}, or remove the setting (`~{key}`)"
            raise given.error(message, key, mode, help=help)

    for what, names in _SPELLINGS.items():
        keys = [f"optimizer.{name}" for name in names]
        if all(map(given.changed, keys)):
            raise given.error(f"{what} is set twice", *keys, help="keep one of them")
    lr, min_lr = given.config.optimizer.lr, given.config.optimizer.min_lr
    if min_lr > lr:
        message = f"`optimizer.min_lr` ({min_lr}) is above `optimizer.lr` ({lr})"
        raise given.error(
            message, "optimizer.min_lr", "optimizer.lr", help="lower `optimizer.min_lr`"
        )


def _check_precision(given: _Given) -> None:
    train, mode = given.config.train, "train.precision"
    if train.reduce_precision not in ("fp32", train.precision):
        key, wanted = "train.reduce_precision", train.reduce_precision
        message = f"gradients cannot be exchanged in {wanted} with `{mode}={train.precision}`"
        allowed = either(dict.fromkeys(("fp32", train.precision)))
        help = f"set `{key}` to {allowed}, or `{mode}` to {wanted}"
        raise given.error(message, key, mode, help=help)

    scale = train.loss_scale
    for key in (f"train.loss_scale.{field.name}" for field in fields(scale)):
        if given.changed(key) and train.precision != "fp16":
            message = f"`{key}` has no effect with `{mode}={train.precision}`"
            help = f"set `{mode}` to fp16, or remove the setting (`~{key}`)"
            raise given.error(message, key, mode, help=help)
    for key in (f"train.loss_scale.{name}" for name in ("window", "hysteresis", "min")):
        if given.changed(key) and not scale.dynamic:
            message = f"`{key}` has no effect with `train.loss_scale.dynamic=false`"
            raise given.error(message, key, help=f"remove the setting (`~{key}`)")
    if scale.dynamic and scale.min > scale.initial:
        low, start = "train.loss_scale.min", "train.loss_scale.initial"
        message = f"`{low}` ({scale.min:g}) is above `{start}` ({scale.initial:g})"
        raise given.error(message, low, start, help=f"lower `{low}`, or raise `{start}`")


def _check_eval(given: _Given) -> None:
    sources = ("eval.path", "eval.fraction", "eval.dataset")
    if len(chosen := list(filter(given.changed, sources))) > 1:
        raise given.error("the held-out data is set twice", *chosen, help="keep one of them")
    if given.config.eval.path == []:
        raise given.error("`eval.path` names no file", "eval.path", help="name one, or set null")
    for key in ("eval.every", "eval.batches"):
        if given.changed(key) and not given.config.eval.has_data:
            help = f"set `{sources[0]}` or `{sources[1]}`, or remove the setting (`~{key}`)"
            raise given.error(f"`{key}` has no effect without held-out data", key, help=help)


def _check_checkpoint(given: _Given) -> None:
    if given.changed(key := "checkpoint.keep_best") and not given.changed("eval.every"):
        help = "set `eval.every`, with `eval.path` or `eval.fraction`"
        raise given.error(f"`{key}` needs evaluation losses to compare", key, help=help)


def _check_size(given: _Given) -> None:
    train = given.config.train
    length = (
        "train.decoder_seq_len" if (train.decoder_seq_len or 0) > train.seq_len else "train.seq_len"
    )
    if train.micro_batch * value_of(given.config, length) > TOKENS.most:
        keys = [length, "train.micro_batch"]
        key = max(keys, key=lambda each: value_of(given.config, each))
        raise TOKENS.error("a micro-batch", key=key, at=given.places(*keys), help=f"lower `{key}`")


def _check_recompute(given: _Given) -> None:
    limits = ("memory.budget", "cluster.device_memory")
    if given.config.memory.recompute == "auto" and not any(map(given.changed, limits)):
        help = f"set `{limits[0]}` or `{limits[1]}` to a size, such as 70GiB"
        message = "`memory.recompute=auto` has no budget to meet"
        raise given.error(message, "memory.recompute", help=help)
