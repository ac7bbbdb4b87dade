"""Which model is trained, and on what task."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shardwright.compiler.config.schema.values import (
    Count,
    Decay,
    InputPath,
    PathOrName,
    Positive,
)


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: Count = 8
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Decay = 0.0
    """On an adapter's input."""
    targets: list[str] | None = None
    """Patterns of the linear layers that get one. None is all those in numbered layers."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Exactly one of `hf`, `spec` and `module` is set."""

    hf: PathOrName | None = None
    """A Hugging Face model: its hub name or its folder."""
    pretrained: bool = True
    """False reads the Hugging Face config alone and draws fresh weights."""
    config: dict[str, Any] = field(default_factory=dict)
    """Overrides of the Hugging Face config."""
    spec: PathOrName | None = None
    """A .sw file, or the name of a shipped one."""
    args: dict[str, Any] = field(default_factory=dict)
    """Arguments of the model in `spec`."""
    module: dict[str, Any] | None = None
    """The user's `nn.Module`: its import path under `_target_`, and its keyword arguments."""
    weights: InputPath | None = None
    """Starting weights as safetensors; for `hf`, in place of the model's own."""
    imports: list[InputPath] = field(default_factory=list)
    """Files that define `torch.library` operators and their rules."""
    task: Literal["causal_lm", "masked_lm", "seq2seq", "custom"] = "causal_lm"
    """What the model takes and how its loss is computed."""
    freeze: list[str] = field(default_factory=list)
    """Patterns of the parameters that are not trained."""
    lora: LoraConfig | None = None
    """Low-rank adapters, which are trained in place of the model's own parameters."""
