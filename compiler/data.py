"""The data at compile time: text and records become token files, and all of it is checked."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.backends.runtime.data import dataset, opening
from shardwright.backends.runtime.data.documents import Documents
from shardwright.backends.runtime.data.formats import find_files
from shardwright.backends.runtime.data.tokens import Corpus
from shardwright.backends.runtime.errors import UsageError
from shardwright.compiler.config.keys import KEY_TYPES
from shardwright.compiler.config.schema import Config, DataConfig
from shardwright.compiler.data_targets import check_targets
from shardwright.compiler.data_text import describe_data, name_files
from shardwright.compiler.dataset import find_modules, with_absolute_paths
from shardwright.compiler.models.user_module import FolderImports
from shardwright.compiler.tokenise.conversion import Conversion
from shardwright.ir.diagnostics import Location, UserError

VERSION = 1
SCAN_LIMIT = 2**28
"""Up to this many tokens are checked against the vocabulary; the rest, as they are read."""


@dataclass(frozen=True)
class PreparedData:
    entry: dict[str, Any]
    """For settings.json. Its `files` are relative to the program's folder, or absolute."""
    files: dict[str, Path]
    """Files in the scratch folder, by their place in the program's folder."""
    description: str
    warnings: list[str]
    dataset: dict[str, Any] | None = None
    """`data.dataset`, with its paths made absolute."""
    held_out_dataset: dict[str, Any] | None = None
    """The same of `eval.dataset`."""


def prepare_data(
    config: Config,
    *,
    vocab: int,
    model_tokenizer: str | None,
    scratch: Path,
    folder: Path = Path(),
    prepared: Mapping[str, Any] = {},
    decoder_start: int | None = None,
) -> PreparedData:
    """Put what the program needs in `scratch`, and open it there as the program will.

    `folder` is the config's, where `data.dataset` is imported from. `prepared` is the task's
    part of the entry.
    """
    data, copies = config.data, scratch / dataset.FOLDER
    _check_settings(data, config.model.task)
    with as_user_errors("data.path", {copies: folder}):
        groups = _find(data.path, "data.path")
        held_out = [path for group in _find(config.eval.path, "eval.path") for path in group]
        paths = [path for group in groups for path in group]
        opening.check_weights(data.weights, len(groups))
        is_built_in = not (paths or data.dataset is not None)
        texts = Conversion(config, vocab, model_tokenizer, scratch)
        names = texts.convert([*paths, *held_out], with_built_in=is_built_in)
        entry = {
            "version": VERSION,
            "files": [names[None]] if is_built_in else [names[path] for path in paths],
            "groups": [len(group) for group in groups],
            "held_out": [names[path] for path in held_out],
            "end_of_text": texts.end_of_text,
            **prepared,
            **texts.markers(decoder_start),
        }
        origin = name_files(paths) or "the built-in text"
        arguments = with_absolute_paths(data.dataset, folder.absolute())
        if arguments is not None:
            _copy(find_modules(arguments, folder), folder, copies)
            origin = arguments["_target_"]
        elif is_built_in or any(path in texts.written for path in paths):
            origin += f" ({texts.tokenizer.name})"

        if (evaluated := with_absolute_paths(config.eval.dataset, folder.absolute())) is not None:
            _copy(find_modules(evaluated, folder, "eval.dataset"), folder, copies)

        settings = asdict(config)
        settings["eval"]["dataset"] = evaluated
        settings["data"] |= {"prepared": entry, "dataset": arguments}
        imports = FolderImports(copies.resolve()) if arguments or evaluated else nullcontext()
        with imports, texts.blaming_the_text():
            sources = opening.open_sources(scratch, settings, vocab)
            for source in (*sources.training, sources.held_out):
                if isinstance(source, Corpus):
                    check_targets(source, data)
            description = describe_data(origin, sources, opening.combine(sources, settings), data)
        texts.warn_of_guesses(sources)
        _check_and_index([*sources.training, sources.held_out], scratch)
    if set(map(Path.resolve, paths)) & set(map(Path.resolve, held_out)):
        texts.warnings.append("eval.path names a file that is also trained on")
    made = [
        path for name in (opening.FOLDER, dataset.FOLDER) for path in scratch.glob(f"{name}/**/*")
    ]
    files = {path.relative_to(scratch).as_posix(): path for path in sorted(made) if path.is_file()}
    return PreparedData(entry, files, description, texts.warnings, arguments, evaluated)


@contextmanager
def as_user_errors(key: str, originals: dict[Path, Path] | None = None) -> Iterator[None]:
    """The runtime's errors as the compiler's. Places in a copied folder name the original."""
    try:
        yield
    except UsageError as error:
        place = error.at
        for copy, original in (originals or {}).items():
            place = place and place.replace(str(copy), str(original))
        at = Location(place) if place and place not in KEY_TYPES else None
        key = key if at else place or key
        raise UserError(error.message, at=at, key=key, note=error.note, help=error.help) from None


def _check_settings(data: DataConfig, task: str) -> None:
    if data.dataset is not None and data.path is not None:
        message = "`data.path` and `data.dataset` both name the data"
        raise UserError(message, key="data.dataset", help="keep one of them")
    if data.dataset is not None and data.overlong == "drop":
        raise UserError(
            "`data.overlong=drop` would have to read all of `data.dataset` before the first step",
            key="data.overlong",
            help="leave the long items out of the dataset, or use `truncate`",
        )
    if data.end_of_text is not None and not data.mask_documents and task == "causal_lm":
        message = "`data.end_of_text` has no effect with `data.mask_documents=false`"
        raise UserError(message, key="data.end_of_text", help="leave it out")


def _find(given: str | list[str] | None, key: str) -> list[list[Path]]:
    """The files of each item."""
    if given == []:
        raise UserError("the list of data files is empty", key=key, help="name a file")
    groups = [find_files(name) for name in ([given] if isinstance(given, str) else given or ())]
    for path, *_ in groups:
        if not path.exists() and path.name.replace(".", "", 1).isdecimal():
            help = "list only paths here, and their weights under `data.weights`"
            raise UserError(f"`{path.name}` is not a file", key=key, help=help)
    return groups


def _copy(files: Iterable[Path], source: Path, destination: Path) -> None:
    for path in files:
        (copy := destination / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def _check_and_index(sources: Iterable[object], scratch: Path) -> None:
    """Do here, once, what would make every launch take longer the more data there is."""
    corpora = [source for source in sources if isinstance(source, Corpus)]
    for corpus in corpora:
        corpus.scan(SCAN_LIMIT // len(corpora))
        for name, table in corpus.tables.items() if isinstance(corpus, Documents) else ():
            if not (path := scratch / opening.FOLDER / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                np.save(path, table)
