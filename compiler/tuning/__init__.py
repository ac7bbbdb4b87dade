"""What is trained: frozen parameters and low-rank adapters.

Both change the module before it is traced, so the passes see only parameters and their roles.
"""

from collections.abc import Container
from dataclasses import replace

from shardwright.backends.runtime.adapters import NEW_HEAD
from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.models import Model, load_model
from shardwright.compiler.tuning.adapters import add_adapters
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
        targets = target_paths(module, tuning.lora.targets)
        model = _training_new_head(add_adapters(model, targets, tuning.lora), targets)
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


def _training_new_head(model: Model, adapted: Container[str]) -> Model:
    """Frozen, a head that starts fresh would stay random."""
    names = [name for name in model.new_head if name.rpartition(".")[0] not in adapted]
    for name in names:
        model.module.get_parameter(name).requires_grad_(True)
    marked = {name: model.entries[name] | {NEW_HEAD: True} for name in names}
    return replace(model, entries=model.entries | marked)
