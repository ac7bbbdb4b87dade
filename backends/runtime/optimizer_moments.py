"""The moments of a bucket's slice."""

from collections.abc import Sequence

from .disk import BLOCK
from .stores import Part, Tiers


class Moments:
    """They lie as the slice does, but for the `gaps`: Muon keeps its matrices' state itself."""

    def __init__(
        self, tiers: Tiers, tier: str, kinds: int, length: int, gaps: Sequence[slice]
    ) -> None:
        self._gaps = gaps
        # Lanes step pages at the same time, so no two pages may come to share a disk block.
        self._unit = BLOCK // 4 if tier == "nvme" else 1
        self.stores = [tiers.zeros(tier, self._packed(length)) for _ in range(kinds)]

    def span(self, span: slice) -> slice:
        """Where the moments of these elements of the slice lie."""
        return slice(self._packed(span.start), self._packed(span.stop)) if self._gaps else span

    def within(self, window: slice, spans: list[slice]) -> list[slice]:
        """The same for spans that count from a window's start, and so do the results."""
        if not self._gaps:
            return spans
        origin = self._packed(window.start)
        starts = (self._packed(window.start + span.start) - origin for span in spans)
        return [slice(at, at + s.stop - s.start) for at, s in zip(starts, spans, strict=True)]

    def parts(self, span: slice) -> list[Part]:
        return [Part(store, self.span(span)) for store in self.stores]

    def _packed(self, place: int) -> int:
        before = (min(place, gap.stop) - gap.start for gap in self._gaps if gap.start < place)
        return place - sum(length - length % self._unit for length in before)
