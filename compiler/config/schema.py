"""Every config key, with its type, its range and its default.

Values are plain data, so `dataclasses.asdict` gives JSON. Paths are absolute strings.
`support.py` lists the settings that are named here but refused because they do not work yet.
"""

import enum
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal


@dataclass(frozen=True, kw_only=True)
class Range:
    """Bounds on a number."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None


class PathKind(enum.Enum):
    """Marks text that names a file or a folder. It is made absolute when the config is read."""

    INPUT = enum.auto()
    """Must exist."""
    INPUT_OR_NAME = enum.auto()
    """A path if it exists or is spelled like one; otherwise a hub name or a shipped name."""
    PREFIX = enum.auto()
    """A path or the start of one: whoever opens it checks that it is there."""
    OUTPUT = enum.auto()
    """Need not exist."""


class Bytes:
    """Marks text that `sizes.parse_size` reads. It stays as the user wrote it."""


Count = Annotated[int, Range(at_least=1)]
Natural = Annotated[int, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]
Decay = Annotated[float, Range(at_least=0, below=1)]
InputPath = Annotated[str, PathKind.INPUT]
PathOrName = Annotated[str, PathKind.INPUT_OR_NAME]
DataPath = Annotated[str, PathKind.PREFIX]
OutputPath = Annotated[str, PathKind.OUTPUT]
Size = Annotated[str, Bytes()]
OffloadTarget = Literal["none", "cpu", "nvme"]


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
    lora: dict[str, Any] | None = None
    """Low-rank adapters: `rank`, `alpha` and `targets`."""


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """The job has dp * tp * pp * cp ranks."""

    dp: Count = 1
    """Data-parallel replicas."""
    tp: Count = 1
    """Ranks that share each layer's matrices."""
    pp: Count = 1
    """Pipeline stages."""
    cp: Count = 1
    """Ranks that share each sequence."""
    ep: Count = 1
    """Ranks that share each layer's experts; divides `dp`."""
    zero: Literal[0, 1, 2, 3] = 0
    """What is sharded over dp: 1 the optimizer's state, 2 gradients too, 3 weights too."""
    zero_group: Count | None = None
    """Shard within this many ranks and replicate across the rest."""
    keep_whole: Natural | None = None
    """Parameters of at most this many elements stay whole under ZeRO-2 and ZeRO-3."""
    prefetch: Natural = 1
    """How many layers ahead weights are gathered or loaded. 0 overlaps nothing."""
    sequence: bool = False
    """Sequence parallelism within tp."""
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"] = "1f1b"
    """The order of micro-batches in the pipeline."""
    chunks: Count = 1
    """Model chunks on each pipeline rank. Left out, it is 2 for `interleaved` and `zbv`."""
    auto: bool = False
    """Let the planner choose what is not set."""


@dataclass(frozen=True, kw_only=True)
class OffloadConfig:
    optimizer: OffloadTarget = "none"
    """Where the optimizer's state lives."""
    params: OffloadTarget = "none"
    """Where weights wait between uses."""
    activations: OffloadTarget = "none"
    """Where saved activations wait for the backward."""
    path: OutputPath | None = None
    """The folder that `nvme` writes to."""


@dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    recompute: Literal["none", "selective", "full", "auto"] = "none"
    """Which activations are computed again in the backward instead of being kept."""
    loss_chunk: Natural | None = None
    """Positions whose logits exist at a time. 0 is all; None lets the compiler choose."""
    budget: Size | None = None
    """The most memory that one device may use, such as 70GiB."""
    host_budget: Size | None = None
    """The same for each node."""
    offload: OffloadConfig = field(default_factory=OffloadConfig)


@dataclass(frozen=True, kw_only=True)
class LossScaleConfig:
    """fp16 multiplies the loss by a scale, so that small gradients do not round to zero."""

    initial: Annotated[float, Range(above=0, at_most=1e30)] = 65536.0
    """The scale at step 1."""
    dynamic: bool = True
    """False keeps the initial scale."""
    window: Count = 1000
    """The scale doubles after this many steps in a row without an overflow."""
    hysteresis: Count = 1
    """Overflows, since the scale last grew, from which each one halves it."""
    min: Positive = 1.0
    """The scale goes no lower."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: Count = 100
    """Optimizer steps."""
    epochs: Positive | None = None
    """Passes over the data, in place of `steps`."""
    seq_len: Count = 256
    """Tokens in one sample."""
    micro_batch: Count = 1
    """Samples in one forward on one rank."""
    global_batch: Count | None = None
    """Samples in one step over all ranks. None is dp * pp * micro_batch."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The dtype of activations and of the weights that compute them."""
    reduce_precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The dtype in which data-parallel ranks exchange gradients: fp32, or `precision`."""
    loss_scale: LossScaleConfig = field(default_factory=LossScaleConfig)
    grad_clip: Positive | None = 1.0
    """The largest L2 norm of the whole gradient. None turns clipping off."""
    z_loss: NonNegative = 0.0
    """Weight of the penalty on the logits' log-sum-exp."""
    balance_loss: NonNegative = 0.0
    """Weight of the experts' load-balancing loss."""
    on_nonfinite: Literal["skip", "stop", "rollback"] = "skip"
    """What to do with a step whose gradient is not finite."""
    seed: Annotated[int, Range(at_least=0, below=2**63)] = 0
    """Seeds fresh weights, the order of samples and dropout."""


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    match: str
    """A pattern of parameter names."""
    lr_scale: NonNegative = 1.0
    """Multiplies the learning rate."""
    weight_decay: NonNegative | None = None
    """None keeps the optimizer's."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    """The update rule."""
    lr: NonNegative = 3.0e-4
    """The peak learning rate."""
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    """Adam's decay rates for the mean and the square of the gradient."""
    eps: Positive = 1.0e-8
    """Added to Adam's denominator."""
    momentum: Decay = 0.0
    """SGD's momentum."""
    weight_decay: NonNegative = 0.0
    """Applies to parameters of two or more dimensions."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises to `lr`."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a share of the steps, in place of `warmup_steps`."""
    decay_steps: Count | None = None
    """The step at which the rate reaches `min_lr`. None is `train.steps`."""
    min_lr: NonNegative = 0.0
    """The rate at the end of the decay."""
    groups: list[ParameterGroup] = field(default_factory=list)
    """Other settings for some of the parameters."""


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: DataPath | list[DataPath] | None = None
    """Token or text files. None is a built-in text."""
    dataset: dict[str, Any] | None = None
    """The user's torch Dataset: its import path under `_target_`, and its keyword arguments."""
    tokenizer: PathOrName | None = None
    """A hub name or a folder. None is the model's tokenizer."""
    shuffle: bool = True
    """False reads the samples in order."""
    pack: bool = True
    """False puts one padded document in each sample."""
    mask_documents: bool = False
    """Packed documents do not attend to each other."""
    overlong: Literal["split", "truncate", "drop"] = "split"
    """What becomes of a document that is longer than a sample."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    path: DataPath | list[DataPath] | None = None
    """Held-out data."""
    fraction: Fraction | None = None
    """The share of the training data to hold out, in place of `path`."""
    every: Count | None = None
    """Steps between evaluations."""
    batches: Count = 50
    """Batches in one evaluation."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: Count | None = None
    """Steps between checkpoints. One is always saved when the run stops."""
    every_minutes: Positive | None = None
    """Minutes between checkpoints."""
    keep: Count = 3
    """How many of the newest checkpoints stay on disk."""
    keep_every: Count | None = None
    """Checkpoints at multiples of this step are never deleted."""
    keep_best: bool = False
    """The checkpoint with the lowest evaluation loss is never deleted."""
    load: InputPath | None = None
    """Resume from this checkpoint."""
    init_from: InputPath | None = None
    """Start at step 0 from this checkpoint's weights."""


@dataclass(frozen=True, kw_only=True)
class DebugConfig:
    watch: list[str] = field(default_factory=list)
    """Modules whose activation and gradient norms are logged."""
    detect_nan: bool = False
    """Stop at the first operator whose result is not finite."""


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    slurm: dict[str, Any] = field(default_factory=dict)
    """The batch script's account, partition, time and set-up lines."""


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    attention: Literal["fused", "math"] = "fused"
    """The device's fused kernel, or plain matmuls and a softmax."""
    matmul: Literal["auto", "torch"] = "auto"
    """The fastest kernel known for the device, or always torch's."""
    compile: bool = False
    """Run each block through `torch.compile`."""


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    devices: Count | None = None
    """How many devices the job may use. None sets no limit."""
    device: Literal["cpu", "cuda"] | None = None
    """What the memory plan is for. None is cuda if this machine has a GPU."""
    device_memory: Size | None = None
    """The memory of one device, such as 80GiB. None is this machine's, if it has such a device."""
    devices_per_node: Count = 8
    """Ranks that share one node's `memory.host_budget`."""


@dataclass(frozen=True, kw_only=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    strategy: InputPath | None = None
    """A .sw file with a strategy block."""
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    debug: DebugConfig = field(default_factory=DebugConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    out: OutputPath = ""
    """The program's folder. Left empty it becomes build/NAME, after the config's name."""
