"""Which rank writes what several hold. Each works that out alone, and all reach one answer."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..flat import Share
from ..mesh import Axis, Mesh
from ..stores import Piece


def own_pieces(mesh: Mesh, held: Iterable[tuple[Share, Piece]]) -> list[Piece]:
    """Replicas divide their pieces evenly. A stage's first rank writes its buffers."""
    is_first = not any(mesh[axis].index for axis in mesh if axis != "pp")
    by_replicas: dict[tuple[Axis, ...], list[Piece]] = defaultdict(list)
    for share, piece in held:
        if piece.boxes and (is_first or share.entry["role"] != "buffer"):
            by_replicas[tuple(axis for axis in share.replicas if axis.size > 1)].append(piece)
    return [piece for axes, pieces in by_replicas.items() for piece in _part(axes, pieces)]


def _part(axes: tuple[Axis, ...], pieces: list[Piece]) -> Iterator[Piece]:
    """Each piece, largest first, goes to the replica that has the least so far."""
    own = 0
    for axis in axes:
        own = own * axis.size + axis.index
    loads = [(0, replica) for replica in range(math.prod(axis.size for axis in axes))]
    for piece in sorted(pieces, key=lambda p: (-p.part.nbytes, p.name, p.boxes[0].offsets)):
        load, replica = loads[0]
        heapq.heapreplace(loads, (load + piece.part.nbytes, replica))
        if replica == own:
            yield piece
