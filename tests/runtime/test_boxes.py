"""The boxes against a tensor that is cut up by plain indexing."""

import itertools
import math

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.backends.runtime.boxes import find_boxes, local_shape

PADDING = -1


@st.composite
def sharded_tensors(draw):
    """An entry with up to two dimensions tiled, each over an axis of its own; the axes' sizes."""
    shape = draw(st.lists(st.integers(1, 4), max_size=3))
    shards, ranks = {}, {}
    for axis, dim in zip(("tp", "ep"), draw(st.permutations(range(len(shape)))), strict=False):
        if draw(st.booleans()):
            units, repeats = draw(st.integers(1, 5)), draw(st.integers(1, 2))
            widths = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
            shards[axis] = {"dim": dim, "units": units, "widths": widths, "repeats": repeats}
            shape[dim] = repeats * units * sum(widths)
            ranks[axis] = draw(st.integers(1, 4))
    return {"shape": shape, "shards": shards}, ranks


def cut(tensor, tiling, index, ranks):
    units, widths = tiling["units"], tiling["widths"]
    rows = tensor.movedim(tiling["dim"], -1).unflatten(-1, (tiling["repeats"], -1))
    parts = []
    for segment in rows.split([units * width for width in widths], dim=-1):
        padded = F.pad(segment.unflatten(-1, (units, -1)), (0, 0, 0, -units % ranks), value=PADDING)
        parts.append(padded.tensor_split(ranks, dim=-2)[index].flatten(-2))
    return torch.cat(parts, dim=-1).flatten(-2).movedim(-1, tiling["dim"])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(sharded_tensors(), st.lists(st.floats(0, 1), max_size=3))
def test_boxes_put_every_element_in_its_place_once(tensor, edges):
    entry, ranks = tensor
    whole = torch.arange(math.prod(entry["shape"])).view(entry["shape"])
    covered = torch.zeros_like(whole)
    for indices in itertools.product(*map(range, ranks.values())):
        places = {axis: (index, ranks[axis]) for axis, index in zip(ranks, indices, strict=True)}
        local = whole
        for axis, tiling in entry["shards"].items():
            local = cut(local, tiling, *places[axis])
        assert local.shape == local_shape(entry, places)

        stops = sorted(round(edge * local.numel()) for edge in (0, *edges, 1))
        for start, stop in itertools.pairwise(stops):
            flat = torch.full((3 + stop - start,), PADDING)[3:]  # a view, as in a bucket
            for box in find_boxes(entry, places, range(start, stop)):
                region = tuple(slice(o, o + n) for o, n in zip(box.offsets, box.sizes, strict=True))
                box.view(flat).copy_(whole[region])
                covered[region] += 1
            assert torch.equal(flat, local.flatten()[start:stop])
    assert covered.eq(1).all()
