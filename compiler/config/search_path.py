"""Finds the files that `defaults:` lists name, and serves them to Hydra."""

import os
import re
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

import shardwright.conf
from shardwright.compiler.config import yaml_file
from shardwright.compiler.config.keys import SECTIONS
from shardwright.compiler.config.nodes import Node

SHIPPED = Path(shardwright.conf.__file__).parent
RECIPES = SHIPPED / "recipes"
SUFFIXES = (".yaml", ".yml")

_PACKAGE_HEADER = re.compile(r"(?:\s*#.*\n)*?\s*#\s*@package +(\S+)")


@dataclass(frozen=True)
class Document:
    settings: Node
    defaults: Node | None = None
    package: str | None = None
    """The key that its settings go under, from a `# @package` line."""

    @classmethod
    def of(cls, tree: Node, package: str | None = None) -> "Document":
        return cls(tree.replaced("defaults", None), tree.find("defaults"), package)

    @classmethod
    def read(cls, path: Path) -> "Document":
        text = yaml_file.read_text(path)
        header = _PACKAGE_HEADER.match(text)
        return cls.of(yaml_file.parse(text, path), header[1] if header else None)


class SearchPath:
    """Documents by Hydra's names for them. The user's folder comes before the shipped ones."""

    def __init__(self, folder: Path) -> None:
        self.folders = (folder, SHIPPED, RECIPES)
        self.documents: dict[str, Document] = {}

    def find(self, name: str) -> Document | None:
        if name not in self.documents:
            suffixes = ("",) if name.endswith(SUFFIXES) else SUFFIXES
            paths = (folder / (name + suffix) for folder in self.folders for suffix in suffixes)
            path = next((path for path in paths if os.path.isfile(path)), None)
            if path is None:
                return None
            self.documents[name] = Document.read(path)
        return self.documents[name]

    def is_group(self, name: str) -> bool:
        return any(os.path.isdir(folder / name) for folder in self.folders)

    def options(self, group: str) -> list[str]:
        files = (path for folder in self.folders for path in (folder / group).glob("*"))
        return sorted({path.stem for path in files if path.suffix in SUFFIXES})


ACTIVE: ContextVar[SearchPath] = ContextVar("search path")
"""Hydra builds its sources itself, from a string, so they get their files from here."""


class DocumentSource(ConfigSource):
    """Shows Hydra each document's `defaults:` list and package. The values stay in nodes."""

    @staticmethod
    def scheme() -> str:
        return "shardwright"

    def load_config(self, config_path: str) -> ConfigResult:
        document = ACTIVE.get().find(config_path)
        assert document is not None
        defaults = document.defaults.plain() if document.defaults else None
        return ConfigResult(
            provider=self.provider,
            path=self.full_path(),
            config=OmegaConf.create({"defaults": defaults or []}),
            header={"package": document.package or _implied_package(config_path, document)},
        )

    def is_config(self, config_path: str) -> bool:
        return ACTIVE.get().find(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return ACTIVE.get().is_group(config_path)

    def available(self) -> bool:
        return True

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return ACTIVE.get().options(config_path)


def _implied_package(name: str, document: Document) -> str | None:
    """Hydra puts a file's keys under its folder's name. Do so only where they could be valid."""
    folder = name.rpartition("/")[0]
    if folder.partition("/")[0] not in SECTIONS or list(document.settings.value) == [folder]:
        return "_global_"
    return None
