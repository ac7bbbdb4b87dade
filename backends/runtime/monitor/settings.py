"""The settings for watching a run that can be changed at launch."""

from ..kinds import POSITIVE, SWITCH, Kind, choice, is_list, optional, whole

MONITOR_SETTINGS = {
    "monitor.peak_tflops": optional(POSITIVE),
    "monitor.tensorboard": optional(SWITCH),
    "monitor.wandb": optional(Kind("a project's name", lambda v: isinstance(v, str) and v != "")),
    "monitor.profile_steps": Kind("a list of steps", lambda v: is_list(v, whole(1).accepts)),
    "monitor.profile_ranks": Kind("a list of ranks", lambda v: is_list(v, whole(0).accepts)),
    "monitor.drift_every": optional(whole(1)),
    "monitor.drift_tolerance": POSITIVE,
    "monitor.on_drift": choice("warn", "stop"),
}
