"""A chat as text, and the places in it where the assistant speaks."""

import os
from typing import Any

from shardwright.compiler.tokenise.tokenizer import BadRecord, Message, Spans, Tokenizer
from shardwright.ir.diagnostics import nearest

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
"""ShareGPT's and Gemini's names."""
_SHAPE = 'write each message as {"role": "user", "content": "..."}'


def as_messages(value: Any, role: str) -> list[Message]:
    """A list of messages, or a text that `role` says."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadRecord("the record's chat is not a list of messages", help=_SHAPE)
    return [_message(each, number) for number, each in enumerate(value, 1)]


def _message(given: Message, number: int) -> Message:
    # Parquet gives every message the keys of all, with nulls.
    message = {key: value for key, value in given.items() if value is not None}
    if "from" in message and "value" in message:
        message = {"role": message["from"], "content": message["value"]}
    if not isinstance(message.get("role"), str):
        raise BadRecord(f"message {number} has no `role`", help=_SHAPE)
    if "tool_calls" in message:
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str):
        raise BadRecord(f"message {number} has no text under `content`", help=_SHAPE)
    role = message["role"].strip().lower()
    if role != "assistant" and nearest(role, ["assistant", "system"]) == "assistant":
        problem = f"message {number} has the role `{role}`, which would not be trained on"
        raise BadRecord(problem, help="did you mean `assistant`?")
    return message | {"role": _ROLES.get(role, role)}


def render_chat(
    tokenizer: Tokenizer, messages: list[Message], first: int = 0, tools: Any = None
) -> tuple[str, Spans]:
    """The text, and each answer from message `first` on, with the marker that ends its turn."""
    turns = [n for n, each in enumerate(messages) if each["role"] == "assistant" and n >= first]
    turns = [n for n in turns if n > 0]  # A greeting answers nothing.
    if not turns:
        raise BadRecord(
            "the chat has no answer to train on",
            help="give it a message with the role `assistant` after the user's, or remove it",
        )
    whole = tokenizer.render(messages, tools=tools)
    spans = []
    for turn in turns:
        before = tokenizer.render(messages[:turn], prompt=True, tools=tools)
        is_last = turn == len(messages) - 1
        through = whole if is_last else tokenizer.render(messages[: turn + 1], tools=tools)
        if whole.startswith(through) and through.startswith(before):
            spans.append((len(before), len(through.rstrip())))
        else:
            start = max(len(_shared_start(before, whole)), spans[-1][1] if spans else 0)
            spans.append(_find_answer(whole, start, through, messages[turn]["content"], turn))
    return whole, spans


def _find_answer(whole: str, start: int, through: str, content: str, turn: int) -> tuple[int, int]:
    """For templates that write a turn differently once others follow it."""
    content = content.strip()
    start = whole.find(content, start) if content and content in through else -1
    if start < 0:
        raise BadRecord(
            f"cannot find message {turn + 1} in what the chat template makes of the record",
            note="the template changes or leaves out an answer once other messages follow it",
            help="give each answer a record of its own, with `prompt` and `completion`",
        )
    stop = start + len(content)
    closing = _shared_start(through.rpartition(content)[2], whole[stop:])
    # The marker is the first line; the next turn's own marker may begin as what follows it does.
    marker = closing.lstrip().partition("\n")[0].rstrip()
    return start, stop + closing.index(marker) + len(marker)


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
