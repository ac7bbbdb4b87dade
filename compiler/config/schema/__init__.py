"""Every config key, with its type, its range and its default.

Values are plain data, so `dataclasses.asdict` gives JSON. Paths are absolute strings.
`support.py` lists the settings that are named here but refused because they do not work yet.
"""

from dataclasses import dataclass, field

from shardwright.compiler.config.schema.checkpoint import CheckpointConfig
from shardwright.compiler.config.schema.cluster import ClusterConfig, LaunchConfig
from shardwright.compiler.config.schema.data import DataConfig
from shardwright.compiler.config.schema.evaluation import DebugConfig, EvalConfig
from shardwright.compiler.config.schema.layout import (
    BackendConfig,
    MemoryConfig,
    OffloadConfig,
    ParallelConfig,
)
from shardwright.compiler.config.schema.model import ModelConfig
from shardwright.compiler.config.schema.monitor import FaultsConfig, MonitorConfig
from shardwright.compiler.config.schema.optimizer import OptimizerConfig, ParameterGroup
from shardwright.compiler.config.schema.train import LossScaleConfig, TrainConfig
from shardwright.compiler.config.schema.values import Bytes, InputPath, OutputPath, PathKind, Range

__all__ = [
    "BackendConfig",
    "Bytes",
    "CheckpointConfig",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "DebugConfig",
    "EvalConfig",
    "FaultsConfig",
    "LaunchConfig",
    "LossScaleConfig",
    "MemoryConfig",
    "ModelConfig",
    "MonitorConfig",
    "OffloadConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "ParameterGroup",
    "PathKind",
    "Range",
    "TrainConfig",
]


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
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    out: OutputPath = ""
    """The program's folder. Left empty it becomes build/NAME, after the config's name."""
