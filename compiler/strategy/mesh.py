"""The ranks, and how the batch is dealt out to them."""

from shardwright.compiler.strategy.settings import Settings
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Mesh


def resolve_mesh(settings: Settings) -> Mesh:
    sizes = {axis: settings[f"parallel.{axis}"] for axis in ("dp", "tp", "pp")}
    mesh, devices = Mesh.of(**sizes), settings["cluster.devices"]
    if devices is not None and mesh.world_size > devices:
        raise UserError(
            f"the layout needs {mesh.world_size} ranks, but `cluster.devices` is {devices}",
            at=settings.places("cluster.devices"),
            key="cluster.devices",
            note="ranks = " + " * ".join(f"{axis}={size}" for axis, size in sizes.items()),
            help=f"make one of these smaller, or set cluster.devices={mesh.world_size}",
        )
    return mesh


def resolve_micro_batches(settings: Settings, mesh: Mesh) -> int:
    batch, micro_batch = settings["train.global_batch"], settings["train.micro_batch"]
    accumulation = settings["train.accumulation_steps"]
    if batch is None:
        return accumulation or mesh.size("pp")
    unit = mesh.size("dp") * micro_batch
    if accumulation and batch != unit * accumulation:
        raise settings.error(
            f"a global batch of {batch} is not {accumulation} accumulation steps "
            f"on dp={mesh.size('dp')} ranks in micro-batches of {micro_batch}",
            "train.accumulation_steps",
            "train.global_batch",
            help=f"set train.global_batch={unit * accumulation}, or train.accumulation_steps=null",
        )
    if batch % unit:
        below = batch // unit * unit
        raise UserError(
            f"a global batch of {batch} does not divide among dp={mesh.size('dp')} ranks "
            f"in micro-batches of {micro_batch}",
            at=settings.places("train.global_batch"),
            key="train.global_batch",
            note=f"it must be a multiple of dp * micro_batch = {unit}",
            help="set train.global_batch to "
            + " or ".join(str(n) for n in (below, below + unit) if n),
        )
    return batch // unit
