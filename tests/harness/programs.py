"""Shorthand for the small programs that test the strict backend."""

from dataclasses import dataclass

import torch.distributed as dist


def in_world(program):
    dist.init_process_group("gloo")
    result = program(dist.get_rank())
    dist.destroy_process_group()
    return result


@dataclass
class Batch:
    works: list

    def wait(self):
        for work in self.works:
            work.wait()


def start_exchange(send=None, receive=None):
    """Start one batch. Both arguments map a peer to a tensor."""
    ops = [dist.P2POp(dist.isend, tensor, peer) for peer, tensor in (send or {}).items()]
    ops += [dist.P2POp(dist.irecv, tensor, peer) for peer, tensor in (receive or {}).items()]
    return Batch(dist.batch_isend_irecv(ops))


def exchange(send=None, receive=None):
    start_exchange(send, receive).wait()
