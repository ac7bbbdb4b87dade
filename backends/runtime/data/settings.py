"""The data settings that can be changed at launch."""

from pathlib import Path
from typing import Any

from ..kinds import PATH, SWITCH, Kind, NeedsCompiling, Settings, absolute, is_list
from .tokens import is_token_file


def _adopt_files(settings: Settings, value: Any) -> Any:
    paths = [absolute(path) for path in ([value] if isinstance(value, str) else value)]
    if not all(is_token_file(Path(path)) for path in paths):
        raise NeedsCompiling("text is tokenised by the compiler")
    settings["data"]["prepared"]["files"] = paths
    return paths[0] if isinstance(value, str) else paths


DATA_SETTINGS = {
    "data.path": Kind(
        "a token file, or a list of them",
        lambda v: PATH.accepts(v) or (v != [] and is_list(v, PATH.accepts)),
        _adopt_files,
    ),
    "data.shuffle": SWITCH,
}
