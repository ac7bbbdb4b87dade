"""From a program's settings to the data that it trains on and the data that it holds out."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UsageError, counted
from .blend import Blend, Part
from .corrupted import Corrupted, Pairs, holds_pairs
from .dataset import FOLDER as MODULES
from .dataset import UserDataset
from .documents import Documents
from .makers import Maker, Seq2Seq, maker_for
from .named import NamedDataset
from .source import Source
from .task_dataset import TaskDataset
from .tokens import Corpus

FOLDER = "data"
"""Where a program keeps the tokens and tables that the compiler made."""


@dataclass(frozen=True)
class Sources:
    """The user's data as it lies: one source for each weight, and the held-out one."""

    training: list[Source]
    held_out: Source | None
    maker: Maker | None = None
    """Makes the task's samples from those of a corpus, unless it is causal."""

    def for_task(self, source: Source) -> Source:
        return (
            Corrupted(source, self.maker) if self.maker and isinstance(source, Corpus) else source
        )


def open_corpus(program: Path, settings: Mapping[str, Any], vocab: int) -> Source:
    """What the run trains on, with what it evaluates on as `held_out`."""
    return combine(open_sources(program, settings, vocab), settings)


def open_sources(program: Path, settings: Mapping[str, Any], vocab: int) -> Sources:
    """Map the token files. Those that the compiler wrote are named relative to the program."""
    # A program of release 0.1.0 has only some of the keys.
    data, seq_len = settings["data"], settings["train"]["seq_len"]
    prepared, pack, overlong = data["prepared"], data.get("pack", True), data.get("overlong")
    end_of_text = data.get("end_of_text")
    options = {
        "vocab": vocab,
        "seq_len": seq_len,
        "documents": data.get("mask_documents", False),
        "end_of_text": prepared.get("end_of_text") if end_of_text is None else end_of_text,
    }
    if maker := maker_for(program, settings):
        options |= {"seq_len": maker.text_len, "overlap": 0}

    def corpus(names: Sequence[str]) -> Source:
        paths = [program / name for name in names]
        if isinstance(maker, Seq2Seq) and holds_pairs(paths, overlong):
            return Pairs(paths, maker, vocab=vocab, folder=program / FOLDER)
        if maker:
            maker.check_corruption()
        if pack and overlong in (None, "split"):
            return Corpus(paths, **options)
        return Documents(paths, pack=pack, overlong=overlong, folder=program / FOLDER, **options)

    def dataset(arguments: Mapping[str, Any], key: str) -> Source:
        if "sample" in prepared:
            form, tables = prepared["sample"], prepared["tables"]
            return NamedDataset(program / MODULES, arguments, key, form, tables)
        if maker:
            truncates = overlong == "truncate"
            return TaskDataset(
                program / MODULES, arguments, key, maker, vocab=vocab, truncates=truncates
            )
        described = {**data, "dataset": arguments}
        return UserDataset(program, described, vocab=vocab, seq_len=seq_len, key=key)

    if data.get("dataset"):
        training = [dataset(data["dataset"], "data.dataset")]
    else:
        training = [corpus(names) for names in _groups(prepared, data.get("weights"))]
    held_out = settings.get("eval", {})
    if held_out.get("dataset"):
        return Sources(training, dataset(held_out["dataset"], "eval.dataset"), maker)
    return Sources(training, corpus(prepared["held_out"]) if held_out.get("path") else None, maker)


def combine(sources: Sources, settings: Mapping[str, Any]) -> Source:
    def blend(parts: Sequence[Source]) -> Source:
        return Blend(parts, settings["data"]["weights"]) if len(parts) > 1 else parts[0]

    training = list(map(sources.for_task, sources.training))
    held_out = sources.held_out and sources.for_task(sources.held_out)
    if fraction := settings.get("eval", {}).get("fraction"):
        cuts = [(source, _kept(source, fraction)) for source in training]
        training = [Part(source, 0, cut) for source, cut in cuts]
        held_out = blend([Part(source, cut, source.samples) for source, cut in cuts])
    corpus = blend(training)
    corpus.held_out = held_out
    return corpus


def check_weights(weights: Sequence[float] | None, paths: int) -> None:
    if weights is not None and len(weights) != paths:
        raise UsageError(
            f"data.weights has {counted(len(weights), 'weight')} for {counted(paths, 'path')}",
            at="data.weights",
            help="give one for each item of data.path; a pattern is one item",
        )


def _groups(prepared: Mapping[str, Any], weights: Sequence[float] | None) -> list[list[str]]:
    if not prepared["files"]:
        raise UsageError("there is no data to train on", at="data.path", help="name a token file")
    if weights is None:
        return [prepared["files"]]
    check_weights(weights, len(prepared["groups"]))
    names = iter(prepared["files"])
    return [list(itertools.islice(names, size)) for size in prepared["groups"]]


def _kept(source: Source, fraction: float) -> int:
    kept = source.samples - max(round(fraction * source.samples), 1)
    if kept < 1:
        raise UsageError(
            f"eval.fraction={fraction} leaves none of {counted(source.samples, 'sample')} "
            "to train on",
            at="eval.fraction",
            help="hold out less, or give more data",
        )
    return kept
