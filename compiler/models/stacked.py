"""Which of transformers' conversions only stack the matrices that a file keeps for each expert."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers.core_model_loading import Concatenate, MergeModulelist

from shardwright.backends.runtime.stacks import stack_key

_STACKING = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def stacking_patterns(converters: Iterable[Any]) -> dict[str, int]:
    """The source patterns of those conversions, each with its place among one expert's parts."""
    return {
        pattern: place
        for converter in converters
        if len(converter.target_patterns) == 1
        and [(type(step), getattr(step, "dim", None)) for step in converter.operations] in _STACKING
        for place, pattern in enumerate(converter.source_patterns)
    }


def stack_keys(parts: Mapping[str, Sequence[tuple[int, str]]]) -> dict[str, str]:
    """For each parameter, from the place and the key of each of its parts."""
    return {name: stack_key(key for _, key in sorted(found)) for name, found in parts.items()}
