"""Sources made of other sources: a weighted blend, and a part of one."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

from ..seeds import derive
from .source import Key, Sample, Source


class Blend(Source):
    """Takes from each source in proportion to its weight, evenly at every point of the run.

    Each source goes through epochs of its own, in an order of its own. An epoch of the blend is as
    many samples as they hold together.
    """

    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        self.sources = list(sources)
        self.seq_len = sources[0].seq_len
        self.samples = sum(source.samples for source in sources)
        self.scanned = all(source.scanned for source in sources)
        self.masked = any(source.masked for source in sources)
        exact = [Fraction(str(weight)) for weight in weights]
        shares = [weight / sum(exact) for weight in exact]
        scale = math.lcm(*(share.denominator for share in shares))
        self._sums = list(itertools.accumulate((int(s * scale) for s in shares), initial=0))

    def example(self, index: int) -> Sample:
        return self.draw(index, (), shuffle=False)

    def draw(self, position: int, key: Key, shuffle: bool) -> Sample:
        number, taken = self.locate(position)
        return self.sources[number].draw(taken, (*key, "source", number), shuffle)

    def locate(self, position: int) -> tuple[int, int]:
        """The source whose turn it is, and how many turns it has had.

        The sources are halved until one is left. Of the first `n` turns, the first half has had
        its share, rounded; so no table of turns is needed.
        """
        first, stop = 0, len(self.sources)
        while stop - first > 1:
            middle = (first + stop) // 2
            part, whole = (self._sums[end] - self._sums[first] for end in (middle, stop))
            before, after = ((n * part + whole // 2) // whole for n in (position, position + 1))
            if after > before:
                stop, position = middle, before
            else:
                first, position = middle, position - before
        return first, position

    def fingerprint(self) -> str:
        parts = [source.fingerprint() for source in self.sources]
        return f"blend-{derive(*parts, *self._sums):016x}"


class Part(Source):
    """The samples of a source from `start` up to `stop`."""

    def __init__(self, source: Source, start: int, stop: int) -> None:
        self._source, self._start = source, start
        self.seq_len, self.samples = source.seq_len, stop - start
        self.scanned, self.masked = source.scanned, source.masked

    def example(self, index: int) -> Sample:
        return self._source.example(self._start + index)

    def visit(self, index: int, key: Key) -> Sample:
        return self._source.visit(self._start + index, key)

    def fingerprint(self) -> str:
        return f"{self._source.fingerprint()}[{self._start}:{self._start + self.samples}]"
