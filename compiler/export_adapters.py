"""What an export makes of a checkpoint's adapters: merged weights, or a folder for `peft`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardwright.backends.runtime.adapters import DOWN, UP, adapters_in
from shardwright.backends.runtime.checkpoint import CheckpointReader
from shardwright.ir.diagnostics import UserError

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_TASKS = {"causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}


class AdaptedWeights:
    """A checkpoint's tensors without its adapters, which are added to them if `merging`."""

    def __init__(self, reader: CheckpointReader, *, merging: bool) -> None:
        self._reader, entries = reader, reader.record["weights"]
        self._layers = _layers(entries) if merging else {}
        adapters = adapters_in(entries)
        self.sources: dict[str, str] = {}
        """For each tensor to write, the stored one that it comes from."""
        self.unties = False
        """Whether tied weights part, because an adapter changes only one of them."""
        for name in (name for name in entries if name not in adapters):
            names = [name, *entries[name]["aliases"]]
            differ = len({self._layers.get(each) for each in names}) > 1
            self.sources |= dict.fromkeys(names if differ else [name], name)
            self.unties |= differ

    def read(self, name: str) -> Tensor:
        reader = self._reader
        weight = reader.read(self.sources[name])
        if layer := self._layers.get(name):
            down, up = (f"{layer}.{child}.weight" for child in (DOWN, UP))
            adapts = reader.record["weights"][down]["adapts"]
            matrix = weight.T if adapts["transposed"] else weight
            matrix.addmm_(reader.read(up), reader.read(down), alpha=adapts["scale"])
        return weight


def _layers(entries: Mapping[str, Any]) -> dict[str, str]:
    """For each name of an adapted weight, the layer under which its adapter is stored."""
    end = f".{DOWN}.weight"
    return {
        f"{alias.removesuffix(end)}.weight": name.removesuffix(end)
        for name in sorted(adapters_in(entries))
        if name.endswith(end)
        for alias in (name, *entries[name]["aliases"])
    }


def require_adapters(reader: CheckpointReader, flag: str) -> None:
    if not adapters_in(reader.record["weights"]):
        raise UserError(
            f"checkpoint {reader.path.name} has no adapters",
            note="it was trained without `model.lora`",
            help=f"leave out {flag} to export the whole model",
        )


def peft_tensors(reader: CheckpointReader) -> dict[str, Tensor]:
    entries = reader.record["weights"]
    return {
        f"base_model.model.{alias}": reader.read(name)
        for name in sorted(adapters_in(entries))
        for alias in (name, *entries[name]["aliases"])
    }


def peft_config(reader: CheckpointReader) -> dict[str, Any]:
    entries, settings = reader.record["weights"], reader.record["settings"]
    targets = [name.removesuffix(".weight") for name in _layers(entries)]
    # To peft, a target is also every module whose path ends with it.
    names = (name for first, entry in entries.items() for name in (first, *entry["aliases"]))
    others = {name.rpartition(".")[0] for name in names} - set(targets)
    endings = tuple(f".{target}" for target in targets)
    excluded = sorted(path for path in others if path.endswith(endings))
    alpha = settings["model.lora.alpha"]
    return {
        "peft_type": "LORA",
        "task_type": _PEFT_TASKS.get(settings["model.task"]) if settings["model.hf"] else None,
        "base_model_name_or_path": base_model(reader),
        "r": settings["model.lora.rank"],
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": settings["model.lora.dropout"],
        "target_modules": targets,
        **({"exclude_modules": excluded} if excluded else {}),
        "fan_in_fan_out": any(entries[n]["adapts"]["transposed"] for n in adapters_in(entries)),
        "bias": "none",
        "inference_mode": True,
    }


def base_model(reader: CheckpointReader) -> str | None:
    """The Hugging Face model that the adapters belong to, if the run took it as it is."""
    settings = reader.record["settings"]
    is_changed = (
        not settings["model.pretrained"]
        or settings["model.weights"]
        or any(key.startswith("model.config.") for key in settings)
        or reader.record["extra"].get("has_other_base")
    )
    return None if is_changed else settings["model.hf"]
