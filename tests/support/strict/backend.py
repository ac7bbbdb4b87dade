"""The rank's side of the strict backend: stand-ins for the functions of `torch.distributed`."""

import functools
import inspect
import itertools
import os
import sys
import threading
from types import SimpleNamespace

import torch.distributed as dist

from tests.support.strict.operation import Group, Operation, Transfer, Violation
from tests.support.strict.work import POISON, Work, overlap

gloo = SimpleNamespace(**vars(dist))
"""The real functions."""

# torch 2.13 has new names for these two and deprecates the old ones, which are all that 2.11 has.
ALL_GATHER = [n for n in ("all_gather_single", "all_gather_into_tensor") if hasattr(dist, n)]
REDUCE_SCATTER = [n for n in ("reduce_scatter_single", "reduce_scatter_tensor") if hasattr(dist, n)]
UNBATCHED = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
NOT_PORTABLE = (
    *("all_gather", "all_to_all", "gather", "reduce", "reduce_scatter", "scatter"),
    *("all_gather_coalesced", "all_reduce_coalesced", "monitored_barrier", "split_group"),
)
# Checkpointing needs these. They take their place in the order, and then run as they are.
OBJECT_COLLECTIVES = (
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "scatter_object_list",
)
REDUCTIONS = {"SUM": dist.ReduceOp.SUM, "MAX": dist.ReduceOp.MAX, "MIN": dist.ReduceOp.MIN}


def require(condition, message):
    if not condition:
        raise Violation(message)


class StrictBackend:
    current = None
    """The backend of this rank."""

    @staticmethod
    def find_bindings():
        """Each (namespace, name, function) where a function of `torch.distributed` goes by a name.

        Our modules may hold the real functions by name. torch's own modules keep them, since the
        real object collectives are built on them. This is called before the fork, because a rank
        that searched for itself would copy every page that holds a module.
        """
        real = {id(value) for value in vars(gloo).values() if callable(value)}
        ours = [m for name, m in sys.modules.items() if name.startswith(("shardwright.", "tests."))]
        return [
            (names, name, value)
            for names in map(vars, (dist, *ours))
            for name, value in names.items()
            if id(value) in real
        ]

    def __init__(self, referee_pipe, bindings):
        self.pipe = referee_pipe
        self.bindings = bindings
        self.rank = int(os.environ["RANK"])
        self.world = Group(0, tuple(range(int(os.environ["WORLD_SIZE"]))))
        self.thread = threading.current_thread()
        self.groups = {}
        self.group_numbers = itertools.count(1)
        self.in_flight = []
        self.joined = False
        self.training = False
        self.connected = set()

    def run(self, function):
        """Call `function` with `torch.distributed` replaced, for the rest of the process's life."""
        StrictBackend.current = self
        self._install()
        if optimizer := sys.modules.get("shardwright.backends.runtime.optimizer"):
            self.watch(optimizer.Optimizer)
        result = function()
        require(not dist.is_initialized(), "the rank ended without destroy_process_group")
        return result

    def watch(self, optimizer_class):
        """Take start-up to end when an optimizer has been built, and a step when it has stepped."""
        optimizer_class.__init__ = _followed_by(optimizer_class.__init__, self.end_start_up)
        optimizer_class.step = _followed_by(optimizer_class.step, self.end_step)

    def end_start_up(self):
        self.training = True

    def end_step(self):
        for work in self.in_flight:
            raise Violation(f"never waited for {work.operation}")

    # Groups

    def init_process_group(self, *args, **kwargs):
        require(not self.joined, "init_process_group was called a second time")
        self.joined = True
        self._meet(Operation("init_process_group", self.world, place=_caller()))
        gloo.init_process_group(*args, **kwargs)
        self.groups[dist.group.WORLD] = self.world

    def new_group(self, ranks=None, *args, **kwargs):
        members = self.world.ranks if ranks is None else tuple(sorted(ranks))
        self._meet(Operation("new_group", self.world, {"ranks": list(members)}, place=_caller()))
        handle = gloo.new_group(ranks, *args, **kwargs)
        group = Group(next(self.group_numbers), members)
        if self.rank in members:
            self.groups[handle] = group
        return handle

    def destroy_process_group(self, group=None):
        if sys.exception() is None:  # else a complaint would hide the error that is being handled
            self.end_step()
            self._meet(Operation("destroy_process_group", self._group(group), place=_caller()))
        gloo.destroy_process_group(group)

    # Collectives

    def barrier(self, group=None, async_op=False, device_ids=None):
        operation = self._operation("barrier", group)
        return self._issue(operation, [], [], lambda: None, async_op)

    def all_reduce(self, tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        operation = self._operation("all_reduce", group, tensor=_describe(tensor), op=_name(op))
        move = functools.partial(gloo.all_reduce, op=op, group=group)
        return self._issue(operation, [tensor], [tensor], move, async_op, in_place=True)

    def broadcast(self, tensor, src=None, group=None, async_op=False, group_src=None):
        root = self._peer(group, src, group_src)
        operation = self._operation("broadcast", group, tensor=_describe(tensor), root=root)
        move = functools.partial(gloo.broadcast, src=root, group=group)
        inputs, outputs = ([tensor], []) if self.rank == root else ([], [tensor])
        return self._issue(operation, inputs, outputs, move, async_op)

    def all_gather(self, full, shard, /, group=None, async_op=False):
        operation = self._operation("all_gather", group, shard=_describe(shard))
        self._check_shard(operation.group, full, shard)
        move = functools.partial(getattr(gloo, ALL_GATHER[0]), group=group)
        return self._issue(operation, [shard], [full], move, async_op)

    def reduce_scatter(self, shard, full, /, op=dist.ReduceOp.SUM, group=None, async_op=False):
        operation = self._operation("reduce_scatter", group, shard=_describe(shard), op=_name(op))
        self._check_shard(operation.group, full, shard)
        move = functools.partial(getattr(gloo, REDUCE_SCATTER[0]), op=op, group=group)
        return self._issue(operation, [full], [shard], move, async_op)

    def all_to_all_single(
        self,
        output,
        input,
        output_split_sizes=None,
        input_split_sizes=None,
        group=None,
        async_op=False,
    ):
        require(not overlap(output, input), "all_to_all_single: input and output overlap")
        ranks = self._group(group).ranks
        transfers = []
        for direction, tensor, sizes in (
            ("send", input, input_split_sizes),
            ("receive", output, output_split_sizes),
        ):
            _describe(tensor)
            pieces = tensor.split(sizes or [len(tensor) // len(ranks)] * len(ranks))
            for peer, piece in zip(ranks, pieces, strict=True):
                transfers.append(Transfer(direction, peer, _describe(piece)))

        def move(output, input):
            gloo.all_to_all_single(output, input, output_split_sizes, input_split_sizes, group)

        operation = self._operation("all_to_all_single", group, transfers)
        return self._issue(operation, [input], [output], move, async_op)

    def object_collective(self, name, *args, **kwargs):
        function = getattr(gloo, name)
        group = inspect.signature(function).bind(*args, **kwargs).arguments.get("group")
        self._meet(self._operation(name, group))
        return function(*args, **kwargs)

    # Point to point

    def p2p_op(self, op, tensor, peer=None, group=None, tag=0, group_peer=None):
        require(tag == 0, "NCCL ignores tags")
        require((peer, group_peer) != (None, None), "NCCL cannot receive from any source")
        peer = self._peer(group, peer, group_peer)
        require(peer != self.rank, "a rank cannot be its own peer")
        real = {dist.isend: gloo.isend, dist.irecv: gloo.irecv}[op]
        return gloo.P2POp(real, tensor, peer, group)

    def batch_isend_irecv(self, ops):
        require(len({op.group for op in ops}) == 1, "a batch takes transfers on exactly one group")
        sends = [op for op in ops if op.op is gloo.isend]
        receives = [op for op in ops if op.op is gloo.irecv]
        for receive, other in itertools.product(receives, ops):
            clash = other is not receive and overlap(receive.tensor, other.tensor)
            require(not clash, "a batch receives into memory that it also uses otherwise")

        def move(*copies):
            pairs = zip([*receives, *sends], copies, strict=True)
            batch = [gloo.P2POp(op.op, copy, op.peer, op.group) for op, copy in pairs]
            for work in gloo.batch_isend_irecv(batch):
                work.wait()

        transfers = [Transfer("send", op.peer, _describe(op.tensor)) for op in sends]
        transfers += [Transfer("receive", op.peer, _describe(op.tensor)) for op in receives]
        operation = self._operation("batch_isend_irecv", ops[0].group, transfers)
        inputs, outputs = [op.tensor for op in sends], [op.tensor for op in receives]
        return [self._issue(operation, inputs, outputs, move, async_op=True)]

    # What all calls share

    def _issue(self, operation, inputs, outputs, move, async_op, in_place=False):
        """Finish `operation` now with `move(*outputs, *inputs)` on copies; deliver it in `wait`."""
        for work in self.in_flight:
            clashes = itertools.chain(
                itertools.product(outputs, work.inputs),
                itertools.product(inputs + outputs, work.outputs),
            )
            if any(overlap(a, b) for a, b in clashes):
                raise Violation(f"{operation} uses memory that is still owned by {work.operation}")
        self._meet(operation)
        copies = [t.detach().clone() for t in (outputs if in_place else outputs + inputs)]
        move(*copies)
        work = Work(operation, inputs, outputs, copies[: len(outputs)], self.in_flight)
        if async_op:
            return work
        work.wait()

    def _meet(self, operation):
        """Block until the referee has seen all participants in this operation."""
        require(threading.current_thread() is self.thread, f"a second thread called {operation}")
        self.pipe.send(operation)
        self.pipe.recv()

    def _operation(self, kind, handle, transfers=(), **details):
        operation = Operation(kind, self._group(handle), details, tuple(transfers), _caller())
        # NCCL stalls the host to connect a group, and again for each peer and direction.
        connections = {operation.group}
        if operation.is_batch:
            connections |= {(operation.group, t.direction, t.peer) for t in transfers}
        if self.training and not connections <= self.connected:
            raise Violation(f"start-up did not warm up the connection for {operation}")
        self.connected |= connections
        return operation

    def _group(self, handle):
        require(dist.is_initialized(), "there is no process group")
        group = self.groups.get(dist.group.WORLD if handle is None else handle)
        require(group, f"rank {self.rank} called a group of which it is not a member")
        return group

    def _peer(self, handle, global_rank, group_rank):
        group = self._group(handle)
        peer = global_rank if group_rank is None else group.ranks[group_rank]
        require(peer in group.ranks, f"{peer} is not in {group}; peers and roots are global ranks")
        return peer

    def _check_shard(self, group, full, shard):
        size, index = len(group.ranks), group.ranks.index(self.rank)
        require(
            full.dim() == shard.dim() == 1
            and (full.dtype, full.numel()) == (shard.dtype, size * shard.numel()),
            f"expected flat buffers with {size} equal shards, got {_describe(full)} of shape "
            f"{list(full.shape)} and {_describe(shard)} of shape {list(shard.shape)}",
        )
        own_slice = shard.data_ptr() == full.data_ptr() + index * shard.nbytes
        require(own_slice or not overlap(full, shard), "the shard overlaps another rank's slice")

    def _install(self):
        methods = (
            *("init_process_group", "new_group", "destroy_process_group", "barrier"),
            *("all_reduce", "broadcast", "all_to_all_single", "batch_isend_irecv"),
        )
        stand_ins = {
            "P2POp": self.p2p_op,
            "get_backend": lambda group=None: "strict",  # so programs issue what NCCL would get
            **{name: getattr(self, name) for name in methods},
            **dict.fromkeys(ALL_GATHER, self.all_gather),
            **dict.fromkeys(REDUCE_SCATTER, self.reduce_scatter),
            **{n: functools.partial(self.object_collective, n) for n in OBJECT_COLLECTIVES},
            **{n: _refusal(f"unbatched {n}: use batch_isend_irecv") for n in UNBATCHED},
            **{n: _refusal(f"{n} is not portable between NCCL and gloo") for n in NOT_PORTABLE},
        }
        by_id = {id(getattr(gloo, n)): f for n, f in stand_ins.items() if hasattr(gloo, n)}
        for names, name, function in self.bindings:
            if id(function) in by_id:
                names[name] = by_id[id(function)]


def _describe(tensor):
    """Check a tensor, and return what its counterparts on other ranks must share with it."""
    require(tensor.dtype in POISON, f"{tensor.dtype} is not portable between NCCL and gloo")
    require(tensor.is_contiguous(), "NCCL takes only contiguous tensors")
    require(tensor.device.type == "cpu", f"a tensor on {tensor.device} is not on the rank's device")
    return f"{str(tensor.dtype).removeprefix('torch.')}[{tensor.numel()}]"


def _name(op):
    for name, reduction in REDUCTIONS.items():
        if op == reduction:
            return name
    raise Violation(f"reduce with SUM, MAX or MIN, not {op}")


def _caller(depth=3):
    """The innermost places in the program that led to this call."""
    places, frame = [], sys._getframe()
    while frame and len(places) < depth:
        if frame.f_code.co_filename != __file__:
            places.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(places)


def _refusal(message):
    def refuse(*args, **kwargs):
        raise Violation(message)

    return refuse


def _followed_by(method, hook):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        result = method(*args, **kwargs)
        hook()
        return result

    return wrapper
