"""A checkpoint's adapters under the names and the config that `peft` reads."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardwright.backends.runtime.adapters import NEW_HEAD, adapters_in
from shardwright.backends.runtime.checkpoint import CheckpointReader
from shardwright.compiler.export.merging import adapted_layers

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_TASKS = {"causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
_OF_THE_HEAD = tuple(
    f"model.config.{key}" for key in ("architectures", "num_labels", "id2label", "label2id")
)


def peft_tensors(reader: CheckpointReader) -> dict[str, Tensor]:
    entries = reader.record["weights"]
    inside = tuple(f"{module}." for module in _whole_modules(entries))
    names = adapters_in(entries).union(name for name in entries if name.startswith(inside))
    return {
        f"base_model.model.{alias}": reader.read(name)
        for name in sorted(names)
        for alias in (name, *entries[name]["aliases"])
    }


def peft_config(reader: CheckpointReader) -> dict[str, Any]:
    entries, settings = reader.record["weights"], reader.record["settings"]
    targets = [name.removesuffix(".weight") for name in adapted_layers(entries)]
    # To peft, a target is also every module whose path ends with it.
    names = (name for first, entry in entries.items() for name in (first, *entry["aliases"]))
    others = {name.rpartition(".")[0] for name in names} - set(targets)
    endings = tuple(f".{target}" for target in targets)
    excluded = sorted(path for path in others if path.endswith(endings))
    alpha = settings["model.lora.alpha"]
    return {
        "peft_type": "LORA",
        "task_type": _PEFT_TASKS.get(settings["model.task"]) if settings["model.hf"] else None,
        "base_model_name_or_path": _base_model(reader),
        "r": settings["model.lora.rank"],
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": settings["model.lora.dropout"],
        "target_modules": targets,
        **({"exclude_modules": excluded} if excluded else {}),
        "modules_to_save": _whole_modules(entries) or None,
        "fan_in_fan_out": any(entries[n]["adapts"]["transposed"] for n in adapters_in(entries)),
        "bias": "none",
        "inference_mode": True,
    }


def _whole_modules(entries: Mapping[str, Any]) -> list[str]:
    return sorted({name.rpartition(".")[0] for name, entry in entries.items() if NEW_HEAD in entry})


def _base_model(reader: CheckpointReader) -> str | None:
    """The Hugging Face model that the adapters belong to, if the run took it as it is."""
    settings = reader.record["settings"]
    is_changed = (
        not settings["model.pretrained"]
        or settings["model.weights"]
        or any(
            key.startswith("model.config.") and not key.startswith(_OF_THE_HEAD) for key in settings
        )
        or reader.record["extra"].get("has_other_base")
    )
    return None if is_changed else settings["model.hf"]
