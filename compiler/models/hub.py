"""Finds a Hugging Face model's folder, and fetches from the hub only the files that are used."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.weight_files import FILE_NAMES, list_files
from shardwright.ir.diagnostics import UserError

_VOCABULARY = ("tokenizer.json", "tokenizer*.model", "spiece.model", "vocab.json", "vocab.txt")
_COMPANIONS = (
    *_VOCABULARY,
    "*.tiktoken",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer_config.json",
)


def fetch_description(name: str) -> Path:
    """The folder with the model's config and tokenizer."""
    if Path(name).is_dir():
        folder = Path(name)
    elif Path(name).is_absolute():
        raise UserError(
            f"{name} is not a folder",
            key="model.hf",
            help="give the folder that holds config.json, or a hub name",
        )
    else:
        with _explaining_errors(name), disable_progress_bars():
            folder = Path(snapshot_download(name, allow_patterns=["config.json", *_COMPANIONS]))
    if not (folder / "config.json").is_file():
        is_adapter = (folder / "adapter_config.json").is_file()
        help = "it is an adapter: name a model that it is merged into" if is_adapter else None
        raise UserError(f"`{name}` has no config.json", key="model.hf", help=help)
    return folder


def fetch_weights(name: str, folder: Path) -> None:
    """Brings the weights into `folder`, in the first format that the model has."""
    fetch = partial(hf_hub_download, name, revision=folder.name)  # A snapshot's name is its commit.
    for file in FILE_NAMES:
        if not Path(name).is_dir():
            with _explaining_errors(name):
                try:
                    fetch(file)
                except EntryNotFoundError:
                    continue
                for shard in list_files(folder / file):
                    fetch(shard.relative_to(folder).as_posix())
        if (folder / file).exists():
            return
    raise UserError(
        f"`{name}` has no weights",
        key="model.hf",
        note=f"none of {', '.join(FILE_NAMES)} is in {folder}, or could be fetched",
        help="set model.pretrained=false to start from fresh weights",
    )


def read_companions(folder: Path) -> dict[str, bytes]:
    """The tokenizer, chat template and generation config, which travel with an export."""
    paths = sorted({path for pattern in _COMPANIONS for path in folder.glob(pattern)})
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def has_tokenizer(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return any(fnmatch(name, pattern) for name in names for pattern in _VOCABULARY)


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, UsageError) as error:
        raise UserError(
            f"`{name}` is not a folder, and cannot be fetched from the Hugging Face hub",
            key="model.hf",
            note=str(error).strip().partition("\n")[0],
            help="check the name and the network; a gated model needs `hf auth login`",
        ) from error
