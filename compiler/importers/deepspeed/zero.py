"""`zero_optimization`."""

from pathlib import Path

from shardwright.compiler.importers.translation import (
    REQUIRED,
    Translation,
    number,
    switch,
    text,
    whole,
    word,
)

_ZERO = "zero_optimization"
_OFFLOADS = {
    # Our name: their section, its legacy switch, and the least stage at which they heed it.
    "optimizer": ("offload_optimizer", "cpu_offload", 1),
    "params": ("offload_param", "cpu_offload_param", 3),
}


def translate_zero(source: Translation) -> None:
    if _ZERO in source:
        stage = source.copy(_ZERO, "parallel.zero", lambda value: int(switch(value)))
    else:
        stage = source.copy(f"{_ZERO}.stage", "parallel.zero", whole, 0)
    for what, (section, legacy, least) in _OFFLOADS.items():
        if stage is not None and stage < least:
            names = [f"{_ZERO}.{legacy}", *source.unsettled(f"{_ZERO}.{section}.")]
            source.skip(f"DeepSpeed ignores it at stage {stage}", *names)
        else:
            _translate_offload(source, what, f"{_ZERO}.{section}", f"{_ZERO}.{legacy}")

    for prefix in ("stage3_", ""):
        name = f"{_ZERO}.{prefix}param_persistence_threshold"
        if stage == 3 and not source.is_open(name):
            source.copy(name, "parallel.keep_whole", whole)
    for name in (f"{_ZERO}.zero_hpz_partition_size", f"{_ZERO}.mics_shard_size"):
        if stage == 3 and (size := source.get(name, number, 1)) > 1:
            note = "the optimizer's state is sharded within the group too"
            source.put("parallel.zero_group", source.get(name, whole, size), name, note=note)
        else:
            source.skip("it is off", name)


def _translate_offload(source: Translation, what: str, section: str, legacy: str) -> None:
    key, device, path = f"memory.offload.{what}", f"{section}.device", f"{section}.nvme_path"
    if source.get(legacy, switch):
        if source.unsettled(f"{section}."):
            message = f"`{legacy}` and `{section}` are both set"
            raise source.error(message, legacy, "remove the first, which is the older form")
        source.put(key, "cpu", legacy)
        return
    source.skip("it is off", legacy)
    tier = source.copy(device, key, word)
    source.expect(f"{section}.ratio", number, 1, "all of the optimizer's state is offloaded")
    if tier != "nvme":
        source.skip("nothing of this goes to nvme", path)
        return
    first = source.settings.get("memory.offload.path", REQUIRED)
    if first is REQUIRED:
        source.copy(path, "memory.offload.path", _folder, REQUIRED, if_open=REQUIRED)
    elif source.get(path, _folder, first) == first:
        source.put("memory.offload.path", first, path)
    else:
        source.refuse(path, f"weights and optimizer share one folder, {first}")


def _folder(value: object) -> str:
    return str(Path(text(value)).absolute())
