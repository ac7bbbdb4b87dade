"""Everything that a run needs in order to go on, and its way into and out of a checkpoint."""

import copy
import json
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from .adapters import NEW_HEAD, adapters_in
from .checkpoint import CheckpointReader
from .data import Loader
from .errors import UsageError
from .flat import Share
from .layout import is_saved
from .model import Model
from .modes import moment_kinds
from .optimizer import Optimizer
from .settings import Settings, flatten
from .stores import Piece

_FIRST_SCALE = "train.loss_scale.initial"


@dataclass
class State:
    settings: Settings
    model: Model
    optimizer: Optimizer
    loader: Loader
    step: int = 0
    """The last finished step."""
    tokens: float = 0
    """Target tokens in all finished steps."""
    extra: dict[str, Any] = field(default_factory=dict)
    """JSON that a checkpoint stores and restores. It must be the same on every rank."""

    def held(self, *, frozen: bool | None = None) -> Iterator[tuple[Share, Piece]]:
        """This rank's parts of the weights and of the optimizer's moments, with their shares.

        `frozen` asks for the frozen weights alone, or for all else.
        """
        for share in self.model.shares:
            if is_saved(share.entry) and frozen in (None, share.entry["role"] == "frozen"):
                yield share, Piece(share.name, share.entry["shape"], share.boxes, share.weights)
        for kind, share, moment in () if frozen else self.optimizer.moments:
            name = _moment_name(kind, share.name)
            yield share, Piece(name, share.entry["shape"], share.boxes, moment)

    def pieces(self) -> Iterator[Piece]:
        return (piece for _, piece in self.held())

    def record(self) -> dict[str, Any]:
        """The rest, as JSON. It is the same on every rank, and later steps leave it as it is."""
        entries, scale = self.model.entries, self.optimizer.loss_scale
        return {
            "step": self.step,
            "updates": int(self.optimizer.updates.item()),
            "skipped": int(self.optimizer.skipped.item()),
            "loss_scale": scale and scale.record(),
            "tokens": self.tokens,
            "data": {"position": self.loader.position, "corpus": self.loader.corpus.fingerprint()},
            "weights": {
                name: {key: entry[key] for key in ("aliases", "adapts", NEW_HEAD) if key in entry}
                for name, entry in entries.items()
                if is_saved(entry)
            },
            "settings": flatten(self.settings),
            "extra": copy.deepcopy(self.extra),
        }

    def restore(self, checkpoint: CheckpointReader, *, allow_data_change: bool) -> list[str]:
        """Go on from a checkpoint under the present settings. Returns what differs, to print."""
        self._check_model(checkpoint)
        record = checkpoint.record
        before, now = record["settings"], flatten(self.settings)
        notes = [
            f"{key}: {json.dumps(before.get(key))} -> {json.dumps(now.get(key))}"
            for key in now | before
            # A setting that an earlier release did not have is no difference.
            if before.get(key) != now.get(key) and (key in before or key.startswith("model."))
        ]

        same_corpus = record["data"]["corpus"] == self.loader.corpus.fingerprint()
        about_data = [note for note in notes if note.startswith(("data.", "eval.fraction"))]
        changes = [] if same_corpus else ["other data"]
        for key in ("train.seq_len", "train.global_batch"):
            if before[key] != now[key]:
                changes.append(f"{key}={before[key]}, not {now[key]}")
        if changes and not allow_data_change:
            raise UsageError(
                f"checkpoint {checkpoint.path.name} was trained with " + " and ".join(changes),
                at=str(checkpoint.path),
                note="\n".join(["going on would change what the remaining steps see", *about_data]),
                help="pass --allow-data-change to go on anyway, or --run-dir for a new run",
            )
        if same_corpus and before["train.seq_len"] == now["train.seq_len"]:
            self.loader.position = record["data"]["position"]
        else:
            self.loader.position = 0
            notes.append("the samples are not the same, so the data starts from its beginning")

        order = ["data.shuffle", *["train.seed"] * now["data.shuffle"]]
        if self.loader.position and any(before[key] != now[key] for key in order):
            notes.append("the order is another, so this epoch repeats some samples and omits some")

        moments = [
            _moment_name(kind, name) in checkpoint.tensors
            for name, entry in self.model.entries.items()
            if entry["role"] == "trainable" and 0 not in entry["shape"]
            for kind in moment_kinds(self.settings["optimizer"], entry)
        ]
        if not all(moments):
            notes.append(f"{moments.count(False)} optimizer moments were not saved and start at 0")
        if any(moments) and not all(moments) and now["optimizer.name"] != "sgd":
            notes.append("they share the others' bias correction, so their first steps differ")
        self.optimizer.updates.fill_(record["updates"] if any(moments) else 0)
        self.optimizer.skipped.fill_(record.get("skipped", 0))
        same_start = before.get(_FIRST_SCALE) == now[_FIRST_SCALE]
        if self.optimizer.loss_scale and record.get("loss_scale") and same_start:
            self.optimizer.loss_scale.restore(record["loss_scale"])
        self.step = self.optimizer.steps = record["step"]
        self.tokens, self.extra = record["tokens"], record.get("extra", {})
        checkpoint.read_into(piece for piece in self.pieces() if piece.name in checkpoint.tensors)
        for piece in (piece for piece in self.pieces() if piece.name not in checkpoint.tensors):
            with piece.part.open("w") as values:  # After a rollback they are not 0 yet.
                values.zero_()
        return notes

    def take_weights(self, checkpoint: CheckpointReader) -> None:
        """Start from a checkpoint's weights, and nothing else of it. It may lack adapters."""
        self._check_model(checkpoint, optional=adapters_in(self.model.entries))
        self.note_other_base()
        checkpoint.read_into(piece for piece in self.pieces() if piece.name in checkpoint.weights)

    def note_other_base(self) -> None:
        """An export must then not name `model.hf` as the model that the adapters belong to."""
        if adapters_in(self.model.entries):
            self.extra["has_other_base"] = True

    def _check_model(self, checkpoint: CheckpointReader, optional: Container[str] = ()) -> None:
        ours = {n: list(e["shape"]) for n, e in self.model.entries.items() if is_saved(e)}
        theirs = {name: list(stored.size) for name, stored in checkpoint.weights.items()}
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name) and (name in theirs or name not in optional):
                raise UsageError(
                    f"checkpoint {checkpoint.path.name} belongs to another model",
                    at=str(checkpoint.path),
                    note=f"`{name}` is {theirs.get(name, 'missing')} there "
                    f"and {ours.get(name, 'missing')} here",
                    help=self._way_out(checkpoint, name),
                )
        for name in sorted(adapters_in(self.model.entries).intersection(checkpoint.weights)):
            entries = checkpoint.record["weights"][name], self.model.entries[name]
            before, now = (entry["adapts"]["scale"] for entry in entries)
            if before != now:
                raise UsageError(
                    f"the adapters of {checkpoint.path.name} are scaled by {before:g}, not {now:g}",
                    at="model.lora.alpha",
                    note="with another alpha, the run would go on with another model",
                    help="keep its alpha, or merge it with `shardwright export` for model.weights",
                )

    def _way_out(self, checkpoint: CheckpointReader, differing: str) -> str:
        if differing in adapters_in(checkpoint.record["weights"]):
            return "keep its `model.lora`, or merge it with `shardwright export` for model.weights"
        if differing in adapters_in(self.model.entries):
            return "to add adapters to it, name it in checkpoint.init_from, with another --run-dir"
        return (
            "name a checkpoint of this model, or start afresh with another --run-dir\n"
            "to give a model another head, export it and name that folder in model.hf"
        )


def _moment_name(kind: str, parameter: str) -> str:
    return f"optimizer/{kind}/{parameter}"
