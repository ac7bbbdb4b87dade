"""Matches the operations that ranks wait in. It runs in the parent process and needs no clock."""

from tests.support.strict.operation import Violation


class Referee:
    """A rank waits in one operation at a time, so a group's operations meet in issue order."""

    def __init__(self, world_size):
        self.world_size = world_size
        self.pending = {}
        self.gone = set()
        self.used_groups = set()

    @property
    def at_rest(self):
        """Whether no rank can move. If any is still waiting then, it is deadlocked."""
        return len(self.pending.keys() | self.gone) == self.world_size

    def leave(self, rank):
        self.gone.add(rank)

    def arrive(self, rank, operation):
        """Record that `rank` waits in `operation`, and return the ranks that may now go on."""
        self.pending[rank] = operation
        for peer in operation.participants:
            if self._face(rank, peer) and not self._agree(rank, peer):
                fault = "batches are not mirrored" if operation.is_batch else "calls differ"
                raise Violation(f"mismatch between ranks {rank} and {peer}: {fault}\n{self}")

        ranks = self._meeting(rank)
        if ranks and operation.kind not in ("init_process_group", "new_group"):
            if operation.group not in self.used_groups and ranks != set(operation.group.ranks):
                raise Violation(f"the first operation on a group needs all its members\n{self}")
            self.used_groups.add(operation.group)
        for released in ranks:
            del self.pending[released]
        return ranks

    def _face(self, rank, peer):
        """Whether `peer` waits in the call that NCCL would pair with that of `rank`."""
        ours, theirs = self.pending[rank], self.pending.get(peer)
        return (
            theirs is not None
            and (theirs.group, theirs.is_batch) == (ours.group, ours.is_batch)
            and rank in theirs.participants
        )

    def _agree(self, rank, peer):
        ours, theirs = self.pending[rank], self.pending[peer]
        return (
            (ours.kind, ours.details) == (theirs.kind, theirs.details)
            and ours.contents("send", peer) == theirs.contents("receive", rank)
            and ours.contents("receive", peer) == theirs.contents("send", rank)
        )

    def _meeting(self, rank):
        """The ranks whose operation completes with that of `rank`; none while one is missing.

        A batch completes as a whole, so it also waits for the other peers of its peers.
        """
        ranks, unvisited = {rank}, [rank]
        while unvisited:
            member = unvisited.pop()
            peers = self.pending[member].participants
            if not all(self._face(member, peer) for peer in peers):
                return set()
            unvisited += peers - ranks
            ranks |= peers
        return ranks

    def __str__(self):
        states = dict.fromkeys(range(self.world_size), "is running")
        states |= {rank: f"waits in {operation}" for rank, operation in self.pending.items()}
        states |= dict.fromkeys(self.gone, "has ended")
        return "\n".join(f"  rank {rank} {state}" for rank, state in states.items())
