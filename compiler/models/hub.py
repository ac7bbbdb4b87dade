"""Finds a Hugging Face model's folder, and fetches from the hub only the files that are used."""

import json
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download

from shardwright.backends.runtime.weight_files import FILE_NAMES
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
        folder = _download(name, ["config.json", *_COMPANIONS])
    if not (folder / "config.json").is_file():
        raise UserError(f"`{name}` has no config.json", key="model.hf")
    return folder


def fetch_weights(name: str, folder: Path) -> None:
    """Brings the weights into `folder`, in the first format that the model has."""
    is_remote = not Path(name).is_dir()
    for file in FILE_NAMES:
        if is_remote:
            _download(name, [file], revision=folder.name)  # A snapshot is named by its commit.
        if (folder / file).exists():
            if is_remote and file.endswith(".json"):
                shards = json.loads((folder / file).read_bytes())["weight_map"].values()
                _download(name, sorted(set(shards)), revision=folder.name)
            return
    raise UserError(
        f"`{name}` has no weights",
        key="model.hf",
        note=f"looked for {', '.join(FILE_NAMES)}",
        help="set model.pretrained=false to start from fresh weights",
    )


def read_companions(folder: Path) -> dict[str, bytes]:
    """The tokenizer, chat template and generation config, which travel with an export."""
    paths = sorted({path for pattern in _COMPANIONS for path in folder.glob(pattern)})
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def has_tokenizer(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return any(fnmatch(name, pattern) for name in names for pattern in _VOCABULARY)


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise UserError(
            f"`{name}` is not a folder, and cannot be fetched from the Hugging Face hub",
            key="model.hf",
            note=str(error).strip().partition("\n")[0],
            help="check the name and the network; a gated model needs `hf auth login`",
        ) from error
