"""Settings that the schema names but the compiler cannot honour yet. They are refused.

To turn one on, take it out of the table and describe it in docs/config.md.
"""

from typing import Any

from shardwright.compiler.config.keys import default_of, either, spell
from shardwright.ir.diagnostics import Location, UserError

DEFAULT_ONLY = (
)

WORKING_VALUES: dict[str, tuple[Any, ...]] = {
    "model.task": ("causal_lm", "custom"),
    **{key: (default_of(key),) for key in DEFAULT_ONLY},
}
"""The only values that work, for each key that does not work in full."""


def refuse_unsupported(key: str, value: Any, at: Location | None) -> None:
    """Raises a `UserError` at `at` if the compiler cannot honour `key` set to `value`."""
    if key not in WORKING_VALUES or value in WORKING_VALUES[key]:
        return
    if key in DEFAULT_ONLY:
        raise UserError(f"`{key}` is not supported yet", at=at, key=key, help="leave it out")
    raise UserError(
        f"`{key}={spell(value)}` is not supported yet",
        at=at,
        key=key,
        help=f"use {either(WORKING_VALUES[key])}",
    )
