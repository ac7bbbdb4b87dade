"""One action on several buckets, for a call whose parameters differ in ZeRO stage or dtype."""

from collections.abc import Callable, Sequence


class Each:
    """`Each([a, b]).start_load()` is `a.start_load()`, then `b.start_load()`."""

    def __init__(self, buckets: Sequence[object]) -> None:
        self._buckets = buckets

    def __getattr__(self, action: str) -> Callable[[], None]:
        def on_each() -> None:
            for bucket in self._buckets:
                getattr(bucket, action)()

        return on_each
