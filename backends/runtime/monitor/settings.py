"""The settings for watching a run and meeting its faults that can be changed at launch."""

from ..kinds import choice

MONITOR_SETTINGS = {
    "train.on_nonfinite": choice("skip", "stop"),
}
