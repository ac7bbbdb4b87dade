"""One record as a document: its tokens, and which of them count in the loss."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.compiler.tokenise.chat import as_messages, render_chat
from shardwright.compiler.tokenise.tokenizer import BadRecord, Spans, Tokenizer
from shardwright.ir.diagnostics import nearest

_CHATS = ("messages", "conversations")
_KINDS = {type(None): "null", bool: "true or false", dict: "a mapping", list: "a list", str: "text"}

Pair = tuple[str, str]


def pair_fields(field: str | None, target_field: str | None) -> tuple[Pair, ...]:
    """A `field` by itself is a text."""
    if target_field:
        return ((field or "source", target_field),)
    return () if field else (("source", "target"), ("prompt", "completion"))


@dataclass(frozen=True)
class Recipe:
    tokenizer: Tokenizer
    field: str | None = None
    chat_template: bool = False
    pairs: tuple[Pair, ...] = ()
    """The fields of a source and a target, which are tokenised apart, for `seq2seq`."""
    end_of_pair: int | None = None
    """Follows both, unless the tokenizer has put it there."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The fields that may be read."""
        usual = (*_CHATS, "prompt", "completion", "text")
        paired = (name for pair in self.pairs for name in pair)
        return tuple(dict.fromkeys((*([self.field] if self.field else usual), *paired, "tools")))

    def missing(self, names: Sequence[str]) -> BadRecord | None:
        """The error for a table or a record with these fields, unless they hold what is needed."""
        if any(set(pair) <= set(names) for pair in self.pairs):
            return None
        if len(self.pairs) == 1:  # The user has named them.
            return missing_field(next(name for name in self.pairs[0] if name not in names), names)
        if self.finds_text(list(names)):
            return None
        return missing_field(self.field, names, takes_pairs=bool(self.pairs))

    def finds_text(self, names: list[str]) -> bool:
        choices = [{name} for name in (*_CHATS, "text")] + [{"prompt", "completion"}]
        return self.field in names if self.field else any(c <= set(names) for c in choices)

    def document(self, record: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """None for a record of blank text. A `str` is a line of JSON."""
        record = _parse(record) if isinstance(record, str) else record
        if missing := self.missing(list(record)):
            raise missing
        if pair := next((pair for pair in self.pairs if record.keys() >= set(pair)), None):
            return self._pair(*(_as_text(record, name) for name in pair))
        text, spans, is_chat = self._text(record)
        if _is_blank(text):
            return None
        if spans is None:
            tokens = self.tokenizer.encode(text, special=True)
            counts = np.ones(len(tokens), bool)
        else:
            tokens, counts = self.tokenizer.mark(text, spans, special=not is_chat)
        end = self.tokenizer.end_of_text
        if is_chat or end is None:  # A template writes its own markers.
            return tokens, counts
        kept = len(tokens) - (end in tokens[-1:])
        return np.append(tokens[:kept], end), np.append(counts[:kept], True)

    def _pair(self, source: str, target: str) -> tuple[np.ndarray, np.ndarray] | None:
        if _is_blank(source) or _is_blank(target):
            return None
        end = self.end_of_pair
        parts = self.tokenizer.encode(source, special=True), self.tokenizer.encode_target(target)
        first, second = (p if end is None or end in p[-1:] else np.append(p, end) for p in parts)
        return np.concatenate([first, second]), np.arange(len(first) + len(second)) >= len(first)

    def _text(self, record: dict[str, Any]) -> tuple[str, Spans | None, bool]:
        """The text, the parts that count if not all do, and whether a template wrote it."""
        given = {name for name, value in record.items() if value is not None}
        name = self.field or next((name for name in _CHATS if name in given), None)
        if name is None and {"prompt", "completion"} <= given:
            return self._answer(record)
        name = name or "text"
        if name not in record:
            raise missing_field(self.field, list(record))
        value = record[name]
        if isinstance(value, list):
            messages = as_messages(value, "user")
            return *render_chat(self.tokenizer, messages, tools=_tools(record)), True
        value = _as_text(record, name)
        if self.chat_template:
            raise BadRecord(
                f"a chat template was asked for, but `{name}` is plain text",
                help="give `messages`, or `prompt` and `completion`; or leave the option out",
            )
        return value, None, False

    def _answer(self, record: dict[str, Any]) -> tuple[str, Spans, bool]:
        prompt, completion = record["prompt"], record["completion"]
        for name in ("prompt", "completion"):
            if not isinstance(record[name], str | list):
                raise BadRecord(f"`{name}` is neither text nor messages", help="put it in quotes")
        if isinstance(prompt, str) and isinstance(completion, str) and not self.chat_template:
            text = prompt + completion
            return text, [(len(prompt), len(text))], False
        asked = as_messages(prompt, "user")
        messages = asked + as_messages(completion, "assistant")
        return *render_chat(self.tokenizer, messages, len(asked), _tools(record)), True


def missing_field(field: str | None, names: Sequence[str], takes_pairs: bool = False) -> BadRecord:
    usual = "`source` with `target`" if takes_pairs else "`messages`"
    wanted = f"`{field}`" if field else f"`text`, {usual}, or `prompt` with `completion`"
    match = nearest(field, names) if field else None
    help = "name the field with --field or data.field"
    help = "name the fields with data.field and data.target_field" if takes_pairs else help
    return BadRecord(
        f"the record has no {wanted}",
        note="it has " + (", ".join(f"`{name}`" for name in names) or "no fields"),
        help=f"did you mean `{match}`?" if match else help,
    )


def _as_text(record: dict[str, Any], name: str) -> str:
    if not isinstance(value := record[name], str):
        kind = _KINDS.get(type(value)) or ("a number" if np.isreal(value) else type(value).__name__)
        raise BadRecord(f"`{name}` is {kind}, not text", help="correct or remove the record")
    return value


def _is_blank(text: str) -> bool:
    """Refuses a text that has no encoding."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"the text has half of a character, \\u{ord(text[error.start]):04x}",
            help="it was probably cut in the middle of an emoji; correct or remove it",
        ) from None
    return not text.strip()


def _tools(record: dict[str, Any]) -> Any:
    tools = record.get("tools")
    return tools if isinstance(tools, list) and tools else None


def _parse(line: str) -> dict[str, Any]:
    help = "JSON Lines has one whole object on each line; `jq -c '.[]'` turns a list into that"
    try:
        record = json.loads(line.removeprefix("\ufeff"), strict=False)  # `cat` leaves such marks
    except json.JSONDecodeError as error:
        message = f"the line is not valid JSON: {error.msg} (column {error.colno})"
        raise BadRecord(message, help=help) from None
    except (RecursionError, ValueError):
        raise BadRecord("the line nests too deeply, or has too long a number", help=help) from None
    if not isinstance(record, dict):
        raise BadRecord(
            f"the line is {_KINDS.get(type(record), 'a number')}, not a JSON object", help=help
        )
    return record
