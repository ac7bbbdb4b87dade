"""The checkpoint settings, all of which can be changed at launch."""

from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from ..kinds import PATH, POSITIVE, SWITCH, Settings, optional, whole

CHECKPOINT_SETTINGS = {
    "checkpoint.every": optional(whole(1)),
    "checkpoint.every_minutes": optional(POSITIVE),
    "checkpoint.background": SWITCH,
    "checkpoint.keep": whole(1),
    "checkpoint.keep_every": optional(whole(1)),
    "checkpoint.keep_best": SWITCH,
    "checkpoint.load": optional(PATH),
    "checkpoint.init_from": optional(PATH),
}

PERIODIC = ("every", "every_minutes", "keep_every", "keep_best")
"""The keys that make a run save before it stops."""


def wants_background(options: Mapping[str, Any]) -> bool:
    """`options` are the `checkpoint` settings."""
    return bool(options["background"]) and any(options[key] for key in PERIODIC)


def check_checkpoint(settings: Settings) -> None:
    if settings["checkpoint"]["keep_best"] and not settings["eval"]["every"]:
        raise UsageError(
            "`checkpoint.keep_best` needs evaluation losses to compare",
            at="checkpoint.keep_best",
            help="set eval.every, with eval.path or eval.fraction",
        )
