"""The summary's line on the data."""

from collections.abc import Sequence
from pathlib import Path

from shardwright.backends.runtime.data.corrupted import Pairs
from shardwright.backends.runtime.data.documents import document_lengths
from shardwright.backends.runtime.data.opening import Sources
from shardwright.backends.runtime.data.source import Source
from shardwright.backends.runtime.data.tokens import Corpus
from shardwright.backends.runtime.errors import counted
from shardwright.compiler.config.schema import DataConfig
from shardwright.compiler.data_pairs import count_truncated
from shardwright.compiler.data_targets import COUNT_LIMIT, count_targets, is_counted_whole

_FATES = {"split": "split", "truncate": "truncated", "drop": "dropped"}


def name_files(paths: Sequence[Path]) -> str:
    return f"{len(paths)} files" if len(paths) > 3 else ", ".join(path.name for path in paths)


def describe_data(origin: str, sources: Sources, trained: Source, data: DataConfig) -> str:
    corpora = [source for source in sources.training if isinstance(source, Corpus)]
    files = [file for corpus in corpora for file in corpus.files]
    sizes = [f"{sum(corpus.tokens for corpus in corpora):,} tokens"] if corpora else []
    if any(file.mask for file in files):
        total = sum(count_targets(corpus, data) for corpus in corpora)
        bound = "at most " * any(is_counted_whole(corpus, data) for corpus in corpora)
        sizes[0] += f" ({bound}{total:,} count in the loss)"
    parts = [f"{origin}: " + ", ".join([*sizes, counted(trained.samples, "sample")])]

    if data.weights and len(data.weights) > 1:
        shares = [f"{100 * weight / sum(data.weights):.3g}%" for weight in data.weights]
        parts.append("blended " + ", ".join(shares[:8]) + ", ..." * (len(shares) > 8))
    if pairs := [corpus for corpus in corpora if isinstance(corpus, Pairs)]:
        parts.append(_describe_pairs(pairs))
    texts = [corpus for corpus in corpora if corpus not in pairs]
    if indexes := [file.index for corpus in texts for file in corpus.files if file.index]:
        runs = (lengths for index in indexes for lengths in document_lengths(index))
        overlong = sum(int((lengths > texts[0].longest).sum()) for lengths in runs)
        documents = counted(sum(index.documents for index in indexes), "document")
        fate = f", {overlong:,} longer than a sample and {_FATES[data.overlong]}"
        parts.append(documents + fate * bool(overlong or data.overlong != "split"))
    if texts and sources.maker:
        parts.append(f"{100 * data.mask_rate:.3g}% of the text is hidden")
    if trained.held_out:
        parts.append(f"{counted(trained.held_out.samples, 'sample')} held out")
    return "; ".join(parts)


def _describe_pairs(corpora: Sequence[Pairs]) -> str:
    pairs = counted(sum(corpus.samples for corpus in corpora), "pair")
    if sum(corpus.tokens for corpus in corpora) > COUNT_LIMIT:
        return f"{pairs}, truncated where too long"
    return f"{pairs}, {sum(map(count_truncated, corpora)):,} too long and truncated"
