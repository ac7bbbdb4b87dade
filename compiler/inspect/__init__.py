"""`shardwright inspect`: what a program's folder says of its plan, with no model and no data."""

from shardwright.compiler.inspect.collectives import Collective, list_collectives
from shardwright.compiler.inspect.folder import ProgramFolder
from shardwright.compiler.inspect.parameters import Placed, list_parameters
from shardwright.compiler.inspect.schedule import timeline_of
from shardwright.compiler.inspect.selection import Selection

__all__ = [
    "Collective",
    "Placed",
    "ProgramFolder",
    "Selection",
    "list_collectives",
    "list_parameters",
    "timeline_of",
]
