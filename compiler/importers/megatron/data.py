"""Data, evaluation and checkpoints."""

import re
from pathlib import Path
from typing import Any

from shardwright.compiler.importers.megatron.flags import copy, is_on, path_of, spelled
from shardwright.compiler.importers.megatron.hiding import translate_hiding
from shardwright.compiler.importers.translation import (
    REQUIRED,
    Translation,
    Verdict,
    count,
    number,
    whole,
)

_EVALUATION = ("--split", "--eval-interval", "--eval-iters", "--valid-data-path")
_AT_LAUNCH = {
    "--save": "--run-dir",
    "--exit-interval": "--stop-after",
    "--exit-duration-in-mins": "--stop-after-minutes",
}


def translate_data(source: Translation, folder: Path) -> None:
    name = spelled(source, "--data-path", "--train-data-path")
    if is_on(source, mock := "--mock-data"):
        source.put("data.path", None, mock, note="a built-in text")
        source.skip("the data is a stand-in", name, *_EVALUATION)
    else:
        if weights := _copy_paths(source, name, "data.path", folder):
            source.put("data.weights", weights, name)
        _translate_evaluation(source, folder, is_split=name == "--data-path")
    if task := source.settings.get("model.task"):
        translate_hiding(source, task)
    else:
        _translate_documents(source)


def _translate_documents(source: Translation) -> None:
    mask, positions = "--reset-attention-mask", "--reset-position-ids"
    is_masked, restarts = is_on(source, mask), is_on(source, positions)
    if is_masked and (restarts or source.settings.get("model.args.position") != "learned"):
        source.put("data.mask_documents", True, mask, positions)
    elif is_masked or restarts:
        reason = "data.mask_documents both masks documents and restarts their positions"
        source.refuse(mask if is_masked else positions, reason)


def _translate_evaluation(source: Translation, folder: Path, *, is_split: bool) -> None:
    held_out, split = "--valid-data-path", "--split"
    trained, validated, tested = source.get(split, _shares, [969, 30, 1])
    if source.get("--eval-iters", whole) == 0 and not (is_split and validated):
        source.skip("nothing is evaluated", *_EVALUATION)
        return
    if held_out in source:
        if _copy_paths(source, held_out, "eval.path", folder):
            source.refuse(held_out, "held-out files are read end to end, without their weights")
        source.skip("the held-out data has its own files", split)
    elif source.is_open(split):
        source.leave(split, "eval.fraction", REQUIRED)
    elif is_split and validated:
        source.put("eval.fraction", validated / (trained + validated + tested), split)
    else:
        source.skip("nothing is held out", *_EVALUATION)
    if is_split and tested and split in source and not source.is_open(split):
        source.refuse(f"{split}'s third share", "there is no test set, so it is trained on")
    if {"eval.path", "eval.fraction"} & source.settings.keys():
        copy(source, "--eval-interval", "eval.every", count, 1000)
        copy(source, "--eval-iters", "eval.batches", lambda value: max(1, whole(value)), 100)


def _copy_paths(source: Translation, name: str, key: str, folder: Path) -> list[float] | None:
    """Takes prefixes, or pairs of a weight and a prefix. Returns the weights of a blend."""
    words = [word for word in source.get(name, list, []) if word]
    if not words:
        source.leave(name, key, REQUIRED)
        return None
    if len(words) == 1 and re.match(r"[\d.]+\s", words[0]):  # A blend, in one pair of quotes.
        words = words[0].split()
    weights = None
    if len(words) % 2 == 0 and all(map(_is_number, words[::2])):
        pairs = [(w, p) for w, p in zip(map(number, words[::2]), words[1::2], strict=True) if w]
        weights, words = [weight for weight, _ in pairs], [prefix for _, prefix in pairs]
    paths = [path_of(word, folder) for word in words]
    source.put(key, paths[0] if len(paths) == 1 else paths, name)
    return weights if len(paths) > 1 else None


def _is_number(word: str) -> bool:
    try:
        return number(word) >= 0
    except ValueError:
        return False


def _shares(value: Any) -> list[float]:
    shares = re.findall(r"[.0-9]+", " ".join(value) if isinstance(value, list) else str(value))
    if not (0 < len(shares) <= 3 and all(map(_is_number, shares)) and number(shares[0])):
        raise ValueError("up to three shares, such as 98,2,0")
    return [*map(number, shares), 0, 0][:3]


def translate_checkpoints(source: Translation) -> None:
    name = spelled(source, "--save-interval", "--persistent-save-interval")
    every = copy(source, name, "checkpoint.every", count)
    kept = copy(source, "--save-retain-interval", "checkpoint.keep_every", count)
    if every and not kept and "--save-retain-interval" not in source:
        source.put("checkpoint.keep_every", every, "every checkpoint is kept")
    if source.values.get("--load") == source.values.get("--save"):
        source.skip("a run resumes from its own folder, but not from Megatron-LM's files", "--load")
    for name, flag in _AT_LAUNCH.items():
        if name in source:
            source.record(Verdict.OPEN, name, f"it is given at launch, as {flag}")
