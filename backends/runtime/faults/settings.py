"""The settings for meeting faults that can be changed at launch."""

from ..kinds import POSITIVE, Kind, choice, is_list, number, optional, whole

_SIGNAL = choice("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP")

FAULT_SETTINGS = {
    "train.on_nonfinite": choice("skip", "stop", "rollback"),
    "faults.stop_signals": Kind(
        f"a list, each {_SIGNAL.description}", lambda v: is_list(v, _SIGNAL.accepts)
    ),
    "faults.hang_minutes": optional(number("above 0 and up to 10000", lambda v: 0 < v <= 10_000)),
    "faults.on_spike": choice("warn", "rollback"),
    "faults.spike_sigmas": optional(POSITIVE),
    "faults.spike_steps": whole(1),
    "faults.spike_window": Kind(
        "a whole number from 2 to 10000", lambda v: type(v) is int and 2 <= v <= 10_000
    ),
    "faults.rollback_margin": whole(0),
    "faults.max_rollbacks": whole(1),
}
