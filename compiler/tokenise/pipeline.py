"""Hands jobs to one worker for each core, and writes their results in order."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from shardwright.backends.runtime.data.tokens import beyond_vocabulary
from shardwright.compiler.text import Progress
from shardwright.compiler.tokenise.reading import Job, Piece, pieces, read_jobs
from shardwright.compiler.tokenise.records import Recipe
from shardwright.compiler.tokenise.tokenizer import BYTE_VALUES, BadRecord, Bytes
from shardwright.compiler.tokenise.writer import BareWriter, Encoded
from shardwright.ir.diagnostics import Location, UserError

FEW_JOBS = 4
"""Up to this many are done sooner than workers start."""

_workers_recipe: Recipe


def progress_bar(paths: Iterable[Path]) -> "tqdm[Any]":
    """Counts the files' bytes, on a terminal."""
    total = sum(path.stat().st_size for path in paths)
    disable = None if total else True
    return tqdm(
        desc="tokenising", total=total, unit="B", unit_scale=True, leave=False, disable=disable
    )


def tokenise(
    sources: Iterable[Path | Iterable[str]],
    recipe: Recipe,
    writer: BareWriter,
    *,
    vocab: int,
    progress: Progress,
    workers: int | None = None,
) -> None:
    """Each source is a file, or the parts of one text."""
    sources = list(sources)
    jobs = itertools.chain.from_iterable(
        read_jobs(source, recipe, progress) if isinstance(source, Path) else pieces(source)
        for source in sources
    )
    origin = str(sources[0]) if isinstance(sources[0], Path) else "the built-in text"
    if isinstance(recipe.tokenizer, Bytes):
        workers = 1  # Passing the text around would cost more than encoding it.
    with closing(_results(jobs, recipe, workers or _cores())) as results:
        for encoded in results:
            if encoded.tokens.max(initial=0) >= vocab:
                error = beyond_vocabulary(encoded.tokens, writer.tokens, vocab, origin)
                if isinstance(recipe.tokenizer, Bytes):
                    error.note = "with no tokenizer, each byte of the text is a token"
                    error.help = f"set data.tokenizer, or use a vocabulary of {BYTE_VALUES} or more"
                raise error
            writer.write(encoded)
    if writer.tokens == 0:
        raise UserError("the data holds no text", at=Location(origin), help="check what wrote it")


def _results(jobs: Iterator[Job], recipe: Recipe, workers: int) -> Generator[Encoded, None, None]:
    head = list(itertools.islice(jobs, FEW_JOBS + 1))
    jobs = itertools.chain(head, jobs)
    if len(head) <= FEW_JOBS or workers == 1 or multiprocessing.current_process().daemon:
        yield from (_encode(job, recipe) for job in jobs)
        return
    # Forked workers share the loaded tokenizer; others would each import torch for seconds.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (recipe,))
    pending: deque[Future[Encoded]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(_work, job))
            if len(pending) > 2 * workers:  # The pool's own `map` would read all the jobs first.
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start_worker(recipe: Recipe) -> None:
    global _workers_recipe
    _workers_recipe = recipe
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it, and ends the pool.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(job: Job) -> Encoded:
    return _encode(job, _workers_recipe)


def _encode(job: Job, recipe: Recipe) -> Encoded:
    if isinstance(job, Piece):
        tokens, end = recipe.tokenizer.encode(job.text), recipe.tokenizer.end_of_text
        if job.is_last and end is not None:
            tokens = np.append(tokens, end)
        return Encoded(tokens, np.ones(len(tokens), bool), [len(tokens)] * job.is_last)

    documents, blank = [(np.zeros(0, np.int64), np.zeros(0, bool))], 0
    for offset, record in enumerate(job.records):
        if isinstance(record, str) and not record.strip("\ufeff \t\xa0\x1a"):
            continue
        try:
            document = recipe.document(record)
        except BadRecord as bad:
            at = job.place(offset)
            raise UserError(bad.message, at=at, note=bad.note, help=bad.help) from None
        blank += document is None
        documents += [document] if document else []
    ends = list(itertools.accumulate(len(tokens) for tokens, _ in documents[1:]))
    tokens, counts = map(np.concatenate, zip(*documents, strict=True))
    return Encoded(tokens, counts, ends, blank)
