"""The evaluation settings that can be changed at launch. `eval.path` is among the data's."""

from typing import Any

from .kinds import NeedsCompiling, Settings, optional, whole


def _adopt(settings: Settings, value: Any) -> Any:
    if not any(map(settings["eval"].get, ("path", "fraction", "dataset"))):
        raise NeedsCompiling("this program has no evaluation: it needs eval.path or eval.fraction")
    return value


EVAL_SETTINGS = {
    "eval.every": optional(whole(1)._replace(adopt=_adopt)),
    "eval.batches": whole(1)._replace(adopt=_adopt),
}
