"""Where the metrics go, and the comparison of replicas."""

from shardwright.compiler.importers.translation import Translation, Verdict, count, text

_VARIABLES = {"--wandb-exp-name": "WANDB_NAME", "--wandb-entity": "WANDB_ENTITY"}


def translate_monitor(source: Translation) -> None:
    if source.values.get(name := "--tensorboard-dir"):
        source.settings["monitor.tensorboard"] = True
        source.record(Verdict.TRANSLATED, name, "monitor.tensorboard=true (in RUN/tensorboard)")
    if source.values.get(name := "--wandb-project"):
        source.copy(name, "monitor.wandb", text)
        for name in filter(source.__contains__, _VARIABLES):
            source.record(Verdict.OPEN, name, f"it is given at launch, as ${_VARIABLES[name]}")
    source.copy("--check-weight-hash-across-dp-replicas-interval", "monitor.drift_every", count)
