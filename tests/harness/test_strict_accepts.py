"""Correct programs give the same results on the strict backend as on gloo."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import all_reduce as imported_all_reduce

from shardwright.backends.runtime.collectives import all_gather, reduce_scatter
from tests.harness.programs import exchange, in_world, start_exchange
from tests.support.ranks import RankFailure, run_ranks
from tests.support.strict.work import POISON

both_backends = pytest.mark.parametrize("strict", [True, False], ids=["strict", "gloo"])


@both_backends
def test_portable_collectives(strict):
    def program(rank):
        def mine():
            return torch.arange(4.0) + 10 * rank

        own = slice(2 * rank, 2 * rank + 2)
        total, largest, root, gathered, scattered, dealt = (mine() for _ in range(6))
        uneven = torch.empty([1, 7][rank])
        works = [
            dist.all_reduce(total, async_op=True),
            dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True),
            dist.broadcast(root, 1, async_op=True),
            all_gather(gathered, gathered[own], None, async_op=True),
            reduce_scatter(scattered[own], scattered, None, async_op=True),
            dist.all_to_all_single(dealt, mine(), async_op=True),
        ]
        for work in works:
            work.wait()
        dist.all_to_all_single(uneven, mine(), [[1, 0], [3, 4]][rank], [[1, 3], [0, 4]][rank])
        dist.barrier()
        return [t.tolist() for t in (total, largest, root, gathered, scattered[own], dealt, uneven)]

    shared = [[10, 12, 14, 16], [10, 11, 12, 13], [10, 11, 12, 13], [0, 1, 12, 13]]
    assert run_ranks(2, in_world, program, strict=strict) == [
        [*shared, [10, 12], [0, 1, 10, 11], [0]],
        [*shared, [14, 16], [2, 3, 12, 13], [1, 2, 3, 10, 11, 12, 13]],
    ]


@both_backends
def test_a_ring_in_one_batch_and_a_chain_in_two(strict):
    def program(rank):
        dist.barrier()
        left, token = torch.empty(()), torch.zeros(())
        exchange({(rank + 1) % 4: torch.tensor(float(rank))}, {(rank - 1) % 4: left})
        if rank > 0:
            exchange(receive={rank - 1: token})
        if rank < 3:
            exchange(send={rank + 1: token + 1})
        return left.item(), token.item()

    assert run_ranks(4, in_world, program, strict=strict) == [(3, 0), (0, 1), (1, 2), (2, 3)]


@both_backends
def test_rows_and_columns_of_sixteen_ranks(strict):
    def program(rank):
        grid = torch.arange(16).view(4, 4)
        rows = [dist.new_group(ranks) for ranks in grid.tolist()]
        columns = [dist.new_group(ranks) for ranks in grid.T.tolist()]
        value = torch.tensor(rank)
        for _ in range(10):
            dist.all_reduce(value, group=rows[rank // 4])
            dist.all_reduce(value, group=columns[rank % 4])
        return value.item()

    assert run_ranks(16, in_world, program, strict=strict) == [120 * 16**9] * 16


@both_backends
def test_a_distributed_checkpoint(strict, tmp_path):
    def program(rank):
        dcp.save({f"of {rank}": torch.tensor([rank + 1])}, checkpoint_id=tmp_path)
        theirs = torch.tensor([0])
        dcp.load({f"of {1 - rank}": theirs}, checkpoint_id=tmp_path)
        return theirs.item()

    assert run_ranks(2, in_world, program, strict=strict) == [2, 1]


def test_a_slow_rank_is_not_a_deadlock():
    def program(rank):
        time.sleep(rank)
        dist.barrier()

    run_ranks(2, in_world, program)


def test_results_arrive_only_in_wait():
    def program(rank):
        for dtype in POISON:
            received = torch.ones(2, dtype=dtype)
            batch = start_exchange({1 - rank: torch.ones(2, dtype=dtype)}, {1 - rank: received})
            assert len(batch.works) == 1
            assert received.isnan().all() if dtype.is_floating_point else (received != 1).all()
            batch.wait()
            assert (received == 1).all()

        full = torch.ones(2)
        work = all_gather(full, full[rank : rank + 1], None, async_op=True)
        assert full[rank] == 1 and full[1 - rank].isnan()
        work.wait()

    run_ranks(2, in_world, program)


def test_a_function_imported_before_the_fork_is_strict_too():
    with pytest.raises(RankFailure, match="contiguous"):
        run_ranks(2, in_world, lambda rank: imported_all_reduce(torch.ones(4)[::2]))
