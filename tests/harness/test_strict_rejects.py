"""One broken program for each check of the strict backend. Gloo alone passes most of them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import ones

from shardwright.backends.runtime.collectives import all_gather, reduce_scatter
from tests.harness.programs import exchange, in_world, start_exchange
from tests.support.ranks import RankFailure, run_ranks
from tests.support.strict import StrictBackend

BROKEN = []


def fails_with(message, ranks=2):
    def register(program):
        BROKEN.append(pytest.param(program, message, ranks, id=program.__name__))
        return program

    return register


# Order


@fails_with(r"deadlock.*\n  rank 0 waits in all_reduce.* group 1 .*\n  rank 1 waits .* group 2 ")
def crossed_groups(rank):
    groups = [dist.new_group(), dist.new_group()]
    order = groups if rank == 0 else groups[::-1]
    for work in [dist.all_reduce(ones(1), group=group, async_op=True) for group in order]:
        work.wait()


@fails_with("deadlock", ranks=3)
def ring_of_sends(rank):
    dist.barrier()
    work = start_exchange(send={(rank + 1) % 3: ones(1)})
    exchange(receive={(rank - 1) % 3: ones(1)})
    work.wait()


@fails_with(r"deadlock.*\n  rank 0 waits in batch_isend_irecv\(receive float32\[1\] from 1\)")
def collective_overtakes_receive(rank):
    dist.barrier()
    if rank == 0:
        work = start_exchange(receive={1: ones(1)})
        dist.all_reduce(ones(1))
        work.wait()
    else:
        dist.all_reduce(ones(1))
        exchange(send={0: ones(1)})


@fails_with(r"deadlock.*\n  rank 0 waits in barrier.*test_strict_rejects.py:\d+.*\n.*1 waits")
def branch_on_rank(rank):
    dist.barrier(dist.new_group()) if rank == 0 else dist.new_group()


@fails_with("not mirrored")
def facing_sends(rank):
    work = start_exchange(send={1 - rank: ones(1)})
    exchange(receive={1 - rank: ones(1)})
    work.wait()


@fails_with("not mirrored")
def short_message(rank):
    exchange(send={1: ones(2)}) if rank == 0 else exchange(receive={0: ones(3)})


@fails_with("not mirrored")
def swapped_messages(rank):
    tensors = [ones(2), ones(2, dtype=torch.int32)]
    op, order = (dist.isend, tensors) if rank == 0 else (dist.irecv, tensors[::-1])
    dist.batch_isend_irecv([dist.P2POp(op, tensor, 1 - rank) for tensor in order])


def fails(name, message, program, ranks=2):
    BROKEN.append(pytest.param(program, message, ranks, id=name))


DTYPES = [torch.float32, torch.int32]
OPS = [dist.ReduceOp.SUM, dist.ReduceOp.MAX]
fails("kinds", "calls differ", lambda r: dist.all_reduce(ones(1)) if r else dist.barrier())
fails("counts", r"differ(.|\n)*\[1\](.|\n)*\[2\]", lambda r: dist.all_reduce(ones(1 + r)))
fails("dtypes", "calls differ", lambda r: dist.all_reduce(ones(1, dtype=DTYPES[r])))
fails("reductions", "calls differ", lambda r: dist.all_reduce(ones(1), OPS[r]))
fails("roots", "calls differ", lambda r: dist.broadcast(ones(1), r))
fails("splits", "calls differ", lambda r: dist.all_to_all_single(ones(3), ones(3), [1, 2], [1, 2]))
fails("objects", "calls differ", lambda r: dist.barrier() if r else dist.all_gather_object([0], 0))

# Arguments

fails("send", "unbatched send", lambda r: dist.send(ones(1), 1 - r))
fails("irecv", "unbatched irecv", lambda r: dist.irecv(ones(1), 1 - r))
fails("tag", "ignores tags", lambda r: dist.P2POp(dist.isend, ones(1), 1 - r, tag=1))
fails("any_source", "any source", lambda r: dist.P2POp(dist.irecv, ones(1)))
fails("own_peer", "its own peer", lambda r: dist.P2POp(dist.irecv, ones(1), r))
fails("list_form", "not portable", lambda r: dist.all_gather([ones(1), ones(1)], ones(1)))
fails("average", "SUM, MAX or MIN", lambda r: dist.all_reduce(ones(1), dist.ReduceOp.AVG))
fails("bool", "bool is not portable", lambda r: dist.all_reduce(ones(1, dtype=torch.bool)))
fails("strided", "contiguous", lambda r: dist.all_reduce(ones(4)[::2]))
fails("device", "rank's device", lambda r: dist.all_reduce(ones(1, device="meta")))
fails("not_flat", "flat buffers", lambda r: all_gather(ones(4, 1), ones(2, 1), None))
fails("unequal_shards", "2 equal shards", lambda r: reduce_scatter(ones(2), ones(5), None))
fails("wrong_slice", "another rank's slice", lambda r: all_gather(x := ones(4), x[:2], None))
fails("all_to_all_in_place", "overlap", lambda r: dist.all_to_all_single(x := ones(2), x))
fails("shared_buffer", "also uses", lambda r: exchange({1 - r: (x := ones(1))}, {1 - r: x}))
fails("non_member", "not a member", lambda r: dist.all_reduce(ones(1), group=dist.new_group([0])))
fails("thread", "second thread", lambda r: ThreadPoolExecutor().submit(dist.barrier).result())


@fails_with("0 is not in group 1 .*global ranks", ranks=3)
def root_is_a_group_rank(rank):
    group = dist.new_group([1, 2])
    if rank:
        dist.broadcast(ones(1), 0, group)


@fails_with("exactly one group")
def batch_on_two_groups(rank):
    groups = [None, dist.new_group()]
    dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(1), 1 - rank, g) for g in groups])


# Memory and waits


@fails_with("written during all_gather")
def input_written(rank):
    work = all_gather(ones(2), shard := ones(1), None, async_op=True)
    shard.zero_()
    work.wait()


@fails_with("written during all_reduce")
def gradient_accumulated_during_its_reduction(rank):
    work = dist.all_reduce(gradient := ones(1), async_op=True)
    gradient += 1
    work.wait()


@fails_with("storage was freed")
def storage_freed(rank):
    work = reduce_scatter(ones(1), full := ones(2), None, async_op=True)
    full.untyped_storage().resize_(0)
    work.wait()


@fails_with("still owned by all_reduce")
def two_operations_on_one_buffer(rank):
    buffer = ones(4)
    dist.all_reduce(buffer[:3], async_op=True)
    dist.all_reduce(buffer[2:], async_op=True)


@fails_with("second wait")
def second_wait(rank):
    work = dist.all_reduce(ones(1), async_op=True)
    work.wait()
    work.wait()


@fails_with("never waited")
def wait_in_the_next_step(rank):
    work = dist.all_reduce(ones(1), async_op=True)
    StrictBackend.current.end_step()
    work.wait()


fails("no_wait", "never waited", lambda r: dist.all_reduce(ones(1), async_op=True))
fails("poll", "polled", lambda r: dist.all_reduce(ones(1), async_op=True).is_completed())

# Start-up and teardown

fails(
    "own_groups_only", r"differ(.|\n)*ranks=\[0\](.|\n)*ranks=\[1\]", lambda r: dist.new_group([r])
)


@fails_with("first operation on a group needs all its members", ranks=3)
def batch_opens_a_group(rank):
    if rank < 2:
        exchange({1 - rank: ones(1)}, {1 - rank: ones(1)})


@fails_with("did not warm up the connection for all_reduce")
def cold_group(rank):
    group = dist.new_group()
    StrictBackend.current.end_start_up()
    dist.all_reduce(ones(1), group=group)


@fails_with("did not warm up the connection for batch")
def cold_direction(rank):
    exchange(send={1: ones(1)}) if rank == 0 else exchange(receive={0: ones(1)})
    StrictBackend.current.end_start_up()
    exchange(send={0: ones(1)}) if rank == 1 else exchange(receive={1: ones(1)})


@fails_with("a second time")
def second_init(rank):
    dist.destroy_process_group()
    dist.init_process_group("gloo")


@pytest.mark.parametrize(("program", "message", "ranks"), BROKEN)
def test_a_broken_program_fails(program, message, ranks):
    with pytest.raises(RankFailure, match=message):
        run_ranks(ranks, in_world, program)


def test_teardown_is_required():
    with pytest.raises(RankFailure, match="without destroy_process_group"):
        run_ranks(2, dist.init_process_group, "gloo")


@pytest.mark.parametrize(
    "program", [crossed_groups, ring_of_sends, collective_overtakes_receive, facing_sends]
)
def test_gloo_alone_misses_what_would_hang_nccl(program):
    run_ranks(3 if program is ring_of_sends else 2, in_world, program, strict=False)
