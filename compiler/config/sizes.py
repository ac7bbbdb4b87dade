"""Sizes in bytes, as users write them and as messages show them."""

import re
from decimal import Decimal

from rich import filesize

SMALLEST_BARE = 10_000
"""Below this, a number without a unit was surely meant to have one."""

_UNITS = {
    "": 1,
    "b": 1,
    **{
        prefix + suffix: base**power
        for power, prefix in enumerate("kmgtp", 1)
        for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
    },
}
_SIZE = re.compile(
    r"([+-]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)", re.IGNORECASE
)


class SizeError(ValueError):
    def __init__(self, wanted: str, help: str) -> None:
        super().__init__(f"expected {wanted}")
        self.wanted = wanted
        self.help = help


def parse_size(size: str | int) -> int:
    """The bytes in `70GiB`, `70 GB` or `7e10`. G and GB are 10^9, and Gi and GiB are 2^30."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise SizeError("a size", "write a number and a unit, such as 70GiB, or null for no value")
    number, unit = match.groups()
    if unit.lower() not in _UNITS:
        raise SizeError("in a known unit", "use KB, MB, GB or TB, or else KiB, MiB, GiB or TiB")
    nbytes = Decimal(number) * _UNITS[unit.lower()]
    if not unit and 0 < nbytes < SMALLEST_BARE:
        raise SizeError(
            "a size with a unit", f"a bare number is bytes; add a unit, as in {number}GiB"
        )
    if nbytes < 1:
        raise SizeError("at least one byte", "write null for no value")
    return int(nbytes)


def format_size(nbytes: float) -> str:
    """In decimal units, such as `75.2 GB`."""
    return filesize.decimal(round(nbytes))
