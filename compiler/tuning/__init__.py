"""What is trained: frozen parameters and low-rank adapters.

Both change the module before it is traced, so the passes see only parameters and their roles.
"""

from collections.abc import Sequence
from dataclasses import replace

from shardwright.backends.runtime.adapters import NEW_HEAD
from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.models import Model, load_model
from shardwright.compiler.tuning.adapters import TARGETS, add_adapters
from shardwright.compiler.tuning.selection import Tuning, frozen_names, target_paths
from shardwright.compiler.tuning.statements import resolve_tuning
from shardwright.ir.diagnostics import UserError

__all__ = ["Tuning", "load_tuned", "tune"]


def load_tuned(loaded: LoadedConfig) -> tuple[Model, Tuning]:
    """The model as it is trained, and what the config and its statements have done to it."""
    config = loaded.config
    model = load_model(config.model, loaded.folder, config.data.tokenizer)
    tuning = resolve_tuning(loaded, model.module)
    return tune(model, tuning), tuning


def tune(model: Model, tuning: Tuning) -> Model:
    """Changes the model's module."""
    module = model.module
    if tuning.lora:
        module.requires_grad_(False)
        targets = _pretrained(target_paths(module, tuning.lora.targets), model)
        model = _training_new_head(add_adapters(model, targets, tuning.lora))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name in frozen_names(parameters, tuning.freeze):
        parameters[name].requires_grad_(False)
    if tuning.freeze and not any(each.requires_grad for each in parameters.values()):
        raise UserError(
            "every parameter is frozen",
            key="model.freeze",
            note="the adapters are too" if tuning.lora else None,
            help="with `model.lora` the base is frozen already; leave `model.freeze` out"
            if tuning.lora
            else "narrow the patterns",
        )
    return model


def _pretrained(targets: Sequence[str], model: Model) -> list[str]:
    """An adapter on a fresh layer would be of no use without that layer's random weights."""
    fresh = {name.rpartition(".")[0] for name in model.new_head}
    if kept := [path for path in targets if path not in fresh]:
        return kept
    raise UserError(
        "every target of the adapters starts fresh",
        key=TARGETS,
        note=f"a fresh layer, such as `{targets[0]}`, is trained whole",
        help="name pretrained layers too, or train the head alone with `model.freeze`",
    )


def _training_new_head(model: Model) -> Model:
    """Frozen, a head that starts fresh would stay random."""
    for name in model.new_head:
        model.module.get_parameter(name).requires_grad_(True)
    marked = {name: model.entries[name] | {NEW_HEAD: True} for name in model.new_head}
    return replace(model, entries=model.entries | marked)
