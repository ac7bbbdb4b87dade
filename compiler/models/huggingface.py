"""A model from transformers, as its own class builds it."""

import copy
import inspect
import json
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardwright.backends.runtime.kinds import is_whole_float
from shardwright.compiler.config.limits import LAYERS
from shardwright.compiler.config.schema import ModelConfig
from shardwright.compiler.models import hub
from shardwright.compiler.models.auto import choose_class, task_warnings
from shardwright.compiler.models.inputs import INPUTS
from shardwright.compiler.models.padding import unread_padding
from shardwright.compiler.models.recorder import record_construction
from shardwright.compiler.models.source import Constructed
from shardwright.compiler.models.stacked import stack_keys, stacking_patterns
from shardwright.compiler.tokenise.tokenizer import open_pretrained
from shardwright.ir.diagnostics import UserError, nearest

# Keys of a transformers config that the compiler sets, and what to use in their place.
_OURS = {
    "dtype": "set train.precision",
    "torch_dtype": "set train.precision",
    "attn_implementation": "set backend.attention",
    "_attn_implementation": "set backend.attention",
    "use_cache": "remove it: training keeps no cache",
}


def construct_huggingface(settings: ModelConfig, tokenizer: str | None = None) -> Constructed:
    """`tokenizer` is exported in place of the model's own."""
    assert settings.hf is not None
    folder = hub.fetch_description(settings.hf)
    config = _read_config(folder / "config.json", settings.config)
    model_class, build = choose_class(config, settings.task)
    try:
        # transformers chooses sdpa attention wherever the class has it. `check` runs the
        # experts' own loop, which takes any size and dtype.
        with record_construction() as tape:
            module = build(config, dtype=torch.float32, experts_implementation="eager")
    except Exception as error:
        key = "model.config" if settings.config else "model.hf"
        raise UserError(f"cannot construct `{model_class.__name__}`: {error}", key=key) from error

    stated = json.loads((folder / "config.json").read_bytes()) | dict(settings.config)
    is_untied = stated.get("tie_word_embeddings") is False
    export_files = hub.read_companions(folder)
    export_files["config.json"] = _exported_config(module, is_untied)
    if tokenizer:
        export_files = _with_tokenizer(export_files, tokenizer)
    module.config.use_cache = False
    takes_cache = "use_cache" in inspect.signature(module.forward).parameters
    options = {"use_cache": False} if takes_cache else {}

    def forward(*inputs: torch.Tensor, **named: torch.Tensor) -> object:
        if settings.task in INPUTS:
            inputs, named = (), dict(zip(INPUTS[settings.task], inputs, strict=True))
        with unread_padding():
            return module(*inputs, **named, **options)

    needs_weights = settings.pretrained and not settings.weights
    if needs_weights:
        hub.fetch_weights(settings.hf, folder)
    positions = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    return Constructed(
        name=folder.name if Path(settings.hf).is_dir() else settings.hf,
        module=module,
        tape=tape,
        forward=forward,
        weights=folder if needs_weights else None,
        rename=partial(_rename, module, "model.hf" if needs_weights else "model.weights"),
        head=_head_of(module) if needs_weights and settings.task not in INPUTS else frozenset(),
        is_untied=is_untied,
        tokenizer=folder if hub.has_tokenizer(folder) else None,
        max_positions=positions if isinstance(positions, int) and positions > 0 else None,
        decoder_start=getattr(module.config, "decoder_start_token_id", None),
        export_files=export_files,
        warnings=(*task_warnings(config, settings.task), *_router_warnings(settings.config)),
    )


def _router_warnings(overrides: Mapping[str, Any]) -> list[str]:
    return [
        f"model.config.{key} adds nothing to a language model's loss; set train.balance_loss"
        for key in ("router_aux_loss_coef", "output_router_logits")
        if overrides.get(key)
    ]


def _head_of(module: Any) -> frozenset[str]:
    """What a class adds to its base model, and the pooler, which only some classes keep."""
    base = {id(p) for name, p in module.base_model.named_parameters() if "pooler." not in name}
    return frozenset(name for name, p in module.named_parameters() if id(p) not in base)


def _read_config(file: Path, overrides: Mapping[str, Any]) -> Any:
    try:
        values = json.loads(file.read_bytes())
        model_type = values["model_type"]
    except (ValueError, KeyError, TypeError) as error:
        message = f"{file} is not a JSON object with a `model_type`"
        raise UserError(message, key="model.hf") from error
    if model_type not in CONFIG_MAPPING:
        raise UserError(
            f"this version of transformers has no model of type `{model_type}`",
            key="model.hf",
            note="code that comes with a model is never run",
            help="upgrade transformers, or copy the model's code and name it in model.module",
        )
    config_class = CONFIG_MAPPING[model_type]
    composite = _composite_of(config_class, values.get("architectures") or ())
    if values.get("quantization_config"):
        raise UserError(
            "a quantised model cannot be trained",
            key="model.hf",
            help="use the model that it was made from",
        )
    # Read by transformers, which has its own spelling of infinite numbers.
    values, _ = config_class.get_config_dict(file.parent)
    values.pop("auto_map", None)

    def parse(values: dict[str, Any], key: str) -> Any:
        name = config_class.attribute_map.get("num_hidden_layers", "num_hidden_layers")
        if isinstance(values.get(name), int) and values[name] > LAYERS.most:
            raise LAYERS.error("the model", key=key, note=f"`{name}` is {values[name]:,}")
        try:
            return config_class.from_dict(copy.deepcopy(values))
        except Exception as error:
            cause = error.__cause__ or error
            raise UserError(f"transformers refuses the config: {cause}", key=key) from error

    # Overrides go in before the config is built, so that what it derives from them follows.
    original = parse(values, "model.hf")
    config = parse(_override(values, original, overrides, "model.config"), "model.config")
    return composite(text_config=config) if composite else config


def _composite_of(config_class: Any, architectures: Container[str]) -> Any:
    """The text model of some multimodal ones is listed only under the config of the whole."""
    if config_class in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name in architectures:
            whole = CONFIG_MAPPING[model_type]
            if whole.sub_configs.get("text_config") is config_class:
                return whole
    return None


def _override(
    values: dict[str, Any], config: Any, overrides: Mapping[str, Any], prefix: str
) -> dict[str, Any]:
    known = {*values, *config.to_dict(), *config.attribute_map, "num_labels"}
    values = dict(values)
    if overrides.get("num_labels", config.num_labels) != config.num_labels:
        values = {k: v for k, v in values.items() if k not in ("id2label", "label2id")}
    for name, value in overrides.items():
        key = f"{prefix}.{name}"
        if name in _OURS:
            raise UserError(f"`{key}` is set by the compiler", key=key, help=_OURS[name])
        if name not in known:
            similar = nearest(name, sorted(known))
            raise UserError(
                f"`{type(config).__name__}` has no key `{name}`",
                key=key,
                help=similar and f"did you mean `{similar}`?",
            )
        name = config.attribute_map.get(name, name)
        current = getattr(config, name, None)
        if isinstance(value, Mapping) and name in config.sub_configs and current is not None:
            value = _override(values.get(name) or current.to_dict(), current, value, key)
        elif isinstance(value, Mapping) and isinstance(current, Mapping):
            value = {**current, **value}
        elif type(current) is int and is_whole_float(value):
            value = int(value)
        values[name] = value
    # A model cut to fewer layers keeps the kinds of its first ones.
    if "num_hidden_layers" in overrides:
        for name in {"layer_types", "mlp_layer_types"} - set(overrides):
            if values.get(name) and isinstance(overrides["num_hidden_layers"], int):
                values[name] = values[name][: overrides["num_hidden_layers"]]
    return values


def _exported_config(module: Any, is_untied: bool) -> bytes:
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    if is_untied:
        config.tie_word_embeddings = False
    return config.to_json_string().encode()


def _with_tokenizer(files: Mapping[str, bytes], source: str) -> dict[str, bytes]:
    """Replaces the tokenizer's files, and makes generation stop at its end-of-text token."""
    tokenizer = open_pretrained(source, "data.tokenizer")
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        tokenizer.save_pretrained(folder)
        replaced = hub.read_companions(Path(folder))
    for name in files.keys() & {"config.json", "generation_config.json"}:
        values, end = json.loads(files[name]), tokenizer.eos_token_id
        ends = values.get("eos_token_id")
        if end is not None and end not in (ends if isinstance(ends, list) else [ends]):
            values["eos_token_id"] = end
        replaced[name] = json.dumps(values, indent=2).encode() + b"\n"
    return replaced


def _rename(module: Any, setting: str, keys: Iterable[str]) -> dict[str, str]:
    """Maps the model's names to the keys of a checkpoint, as `from_pretrained` would."""
    state = module.state_dict()
    transforms = get_model_conversion_mapping(module)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    prefix = module.base_model_prefix
    stacking, found, parts = stacking_patterns(converters), {}, defaultdict(list)
    for key in keys:
        name, converter = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, converter = key, None
        if converter in stacking and name in state:
            parts[name].append((stacking[converter], key))
        elif converter is not None and name in state:
            resave = (
                "load the model with `from_pretrained`, write it with "
                "`save_pretrained(FOLDER, save_original_format=False)`, and use that folder"
            )
            raise UserError(
                f"transformers builds `{name}` by rearranging `{key}`, "
                "so a rank cannot read its own part from these weights",
                key=setting,
                # Under the model's own name, it would be rearranged again after saving.
                help="start from fresh weights" if key == name else resave,
            )
        found[name] = key
    return found | stack_keys(parts)
