"""The checkpoint settings that can be changed at launch."""

from ..kinds import optional, whole

CHECKPOINT_SETTINGS = {
    "checkpoint.every": optional(whole(1)),
    "checkpoint.keep": whole(1),
}
