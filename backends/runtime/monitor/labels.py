"""Names for what a step is doing, taken from the values that it passes around."""

from collections.abc import Iterable

from ..model import Model


def call_name(model: Model, values: Iterable[object]) -> str | None:
    """The call, such as `layers.3`, whose bucket, weights or gradients are among `values`."""
    identities = set(map(id, values))
    for bucket in model.buckets:
        if not identities.isdisjoint(map(id, (bucket, bucket.weights, bucket.grads))):
            return bucket.name
    return None
