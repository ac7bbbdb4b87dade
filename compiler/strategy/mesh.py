"""The ranks, and how the batch is dealt out to them."""

from shardwright.backends.runtime.errors import counted
from shardwright.compiler.config.limits import MICRO_BATCHES, RANKS
from shardwright.compiler.strategy.settings import Settings
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Mesh


def resolve_mesh(settings: Settings) -> Mesh:
    sizes = {axis: settings[f"parallel.{axis}"] for axis in ("dp", "tp", "pp")}
    sizes |= {"cp": cp} if (cp := settings["parallel.cp"]) > 1 else {}
    mesh, devices = Mesh.of(**sizes, ep=settings["parallel.ep"]), settings["cluster.devices"]
    product = "ranks = " + " * ".join(f"{axis}={size}" for axis, size in sizes.items())
    if mesh.world_size > RANKS.most:
        largest = f"parallel.{max(sizes, key=sizes.__getitem__)}"
        at = settings.places(largest)
        raise RANKS.error("the layout", at=at, key=largest, note=product)
    if devices is not None and mesh.world_size > devices:
        raise UserError(
            f"the layout needs {mesh.world_size} ranks, but `cluster.devices` is {devices}",
            at=settings.places("cluster.devices"),
            key="cluster.devices",
            note=product,
            help=f"make one of these smaller, or set cluster.devices={mesh.world_size}",
        )
    _check_tensor_groups(settings)
    _check_expert_groups(settings)
    if cp > 1 and settings["model.task"] == "custom":
        raise settings.error(
            "a custom task cannot be split over cp",
            "parallel.cp",
            "model.task",
            note="nothing says where the positions lie in its tensors, or how its loss treats them",
            help="set parallel.cp=1",
        )
    return mesh


def describe_mesh(mesh: Mesh) -> str:
    axes = ("dp", "tp", "pp", *["cp"] * (mesh.size("cp") > 1))
    product = " x ".join(f"{axis}={mesh.size(axis)}" for axis in axes)
    experts = f", ep={mesh.ep} within dp" * (mesh.ep > 1)
    return f"{product} = {counted(mesh.world_size, 'rank')}{experts}"


def _check_expert_groups(settings: Settings) -> None:
    dp, ep = settings["parallel.dp"], settings["parallel.ep"]
    if dp % ep:
        raise settings.error(
            f"ep={ep} does not divide dp={dp}",
            "parallel.ep",
            "parallel.dp",
            note="experts are dealt out to data-parallel ranks, so ep adds no ranks of its own",
            help=f"make parallel.dp a multiple of {ep}",
        )


def _check_tensor_groups(settings: Settings) -> None:
    """Where nobody has said how large a node is, the launch files ask for one that is enough."""
    key, group = "cluster.devices_per_node", settings["parallel.tp"]
    if settings.is_set(key) and group > settings[key]:
        raise settings.error(
            f"a tensor group of {group} ranks does not fit in a node of {settings[key]}",
            "parallel.tp",
            key,
            note="its ranks exchange activations in every layer, so they must share a node",
            help=f"set parallel.tp to {settings[key]} or less, and span nodes with pp or dp",
        )


def resolve_micro_batches(settings: Settings, mesh: Mesh) -> int:
    batch, micro_batch = settings["train.global_batch"], settings["train.micro_batch"]
    accumulation = settings["train.accumulation_steps"]
    if accumulation and accumulation > MICRO_BATCHES.most:
        key = "train.accumulation_steps"
        raise MICRO_BATCHES.error("a rank's step", at=settings.places(key), key=key)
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
    if batch // unit > MICRO_BATCHES.most:
        key = "train.global_batch"
        help = f"`{key}` counts samples, not tokens; lower it, or raise `train.micro_batch`"
        raise MICRO_BATCHES.error("a rank's step", at=settings.places(key), key=key, help=help)
    return batch // unit
