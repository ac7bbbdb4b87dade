"""A checkpoint's weights as the plain model has them, with or without the adapters' change."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardwright.backends.runtime.adapters import DOWN, UP, adapters_in
from shardwright.backends.runtime.checkpoint import CheckpointReader


class AdaptedWeights:
    """A checkpoint's tensors without its adapters, which are added to them if `merging`."""

    def __init__(self, reader: CheckpointReader, *, merging: bool) -> None:
        self._reader, entries = reader, reader.record["weights"]
        self._layers = adapted_layers(entries) if merging else {}
        adapters = adapters_in(entries)
        names = {n: [n, *entry["aliases"]] for n, entry in entries.items() if n not in adapters}
        self.unties = any(len(set(map(self._layers.get, tied))) > 1 for tied in names.values())
        """Whether tied weights part, because an adapter changes only one of them."""
        # transformers has one switch for all ties, so the others part too.
        self._sources = {
            name: first
            for first, tied in names.items()
            for name in (tied if self.unties else [first])
        }
        """For each tensor to write, the stored one that it comes from."""

    def stored(self) -> dict[str, Any]:
        """For each tensor to write, its `.size` and `.properties.dtype`."""
        return {name: self._reader.weights[source] for name, source in self._sources.items()}

    def read(self, name: str) -> Tensor:
        reader = self._reader
        weight = reader.read(self._sources[name])
        if layer := self._layers.get(name):
            down, up = (f"{layer}.{child}.weight" for child in (DOWN, UP))
            adapts = reader.record["weights"][down]["adapts"]
            matrix = weight.T if adapts["transposed"] else weight
            matrix.addmm_(reader.read(up), reader.read(down), alpha=adapts["scale"])
        return weight


def adapted_layers(entries: Mapping[str, Any]) -> dict[str, str]:
    """For each name of an adapted weight, the layer under which its adapter is stored."""
    end = f".{DOWN}.weight"
    return {
        f"{alias.removesuffix(end)}.weight": name.removesuffix(end)
        for name in sorted(adapters_in(entries))
        if name.endswith(end)
        for alias in (name, *entries[name]["aliases"])
    }
