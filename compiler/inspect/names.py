"""Many numbered names as one: `blocks.{0..11}.up`."""

import re
from collections.abc import Sequence
from itertools import groupby

_INDEX = re.compile(r"(?<![^.])\d+(?![^./])")


def family(name: str) -> str:
    """Equal for names that differ only in their first index."""
    return _INDEX.sub("*", name, count=1)


def abbreviate(names: Sequence[str]) -> str:
    families: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        families.setdefault(family(name), []).append(name)
    return ", ".join(map(_abbreviate_family, families.values()))


def ranges(numbers: Sequence[int]) -> str:
    """`0..3,8,9`."""
    stretches = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in stretch] for _, stretch in stretches)
    return ",".join(f"{r[0]}..{r[-1]}" if len(r) > 2 else ",".join(map(str, r)) for r in runs)


def _abbreviate_family(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    indices = [int(match[0]) for name in names if (match := _INDEX.search(name))]
    return _INDEX.sub(f"{{{ranges(indices)}}}", names[0], count=1)
