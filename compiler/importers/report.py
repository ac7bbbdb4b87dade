"""A translation as the account on the screen, and as the file."""

from typing import Any

import yaml

from shardwright.compiler.config.interpolation import escape
from shardwright.compiler.config.keys import SECTIONS
from shardwright.compiler.importers.translation import Formula, Required, Translation, Verdict

_WIDEST_NAME = 44


def account(translation: Translation) -> list[str]:
    """The most important verdicts come last, where they stay on the screen."""
    lines = []
    for verdict, rows in translation.rows.items():
        if verdict is Verdict.DEFAULT:
            rows = {"without " * name.startswith("--") + name: row for name, row in rows.items()}
        if rows:
            width = min(max(map(len, rows)), _WIDEST_NAME)
            lines.append(f"{verdict.value}:")
            lines += [
                f"  - {name:<{width}}  {', '.join(details)}" for name, details in rows.items()
            ]
            lines.append("")
    return list(map(_printable, lines[:-1]))


def to_yaml(translation: Translation, source: str) -> str:
    config: dict[str, Any] = {section: {} for section in SECTIONS}
    for key, value in translation.settings.items():
        *parents, name = key.split(".")
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = str(value) if isinstance(value, Required | Formula) else escape(value)
    config = {name: section for name, section in config.items() if section}
    title = (
        f"# Imported from the {translation.tool} `{source}`. The end says what became of each key."
    )
    settings = yaml.safe_dump(config, sort_keys=False, width=1000)
    comments = [f"# {line}".rstrip() for line in account(translation)]
    return "\n".join([_printable(title), settings, *comments, ""])


def _printable(line: str) -> str:
    """A line break in the user's text must not end a comment, nor an escape reach the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
