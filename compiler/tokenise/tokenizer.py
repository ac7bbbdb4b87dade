"""The two ways from text to tokens: a Hugging Face tokenizer, or one token for each byte."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.ir.diagnostics import UserError

BYTE_VALUES = 256
Spans = Sequence[tuple[int, int]]
"""Ranges of characters."""
Message = dict[str, Any]


class BadRecord(UserError):
    """Whoever knows the record's file and line adds them."""


class Tokenizer(ABC):
    name: str
    size: int
    end_of_text: int | None = None

    @abstractmethod
    def encode(self, text: str, *, special: bool = False) -> np.ndarray:
        """With `special`, the tokenizer adds what it puts around a text, such as a first token."""

    @abstractmethod
    def mark(self, text: str, spans: Spans, *, special: bool) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and whether each has a character in one of `spans`."""

    def render(self, messages: list[Message], *, prompt: bool = False, tools: Any = None) -> str:
        """A chat as text. With `prompt`, it ends where the assistant's next answer begins."""
        raise BadRecord(
            f"the record is a chat, but there is no chat template in {self.name}",
            help="use the tokenizer of an instruction-tuned model, "
            "or put a chat_template.jinja in the tokenizer's folder",
        )


class Bytes(Tokenizer):
    name = "bytes as tokens"

    def __init__(self, size: int = BYTE_VALUES) -> None:
        self.size = size

    def encode(self, text: str, *, special: bool = False) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int64) % self.size

    def mark(self, text: str, spans: Spans, *, special: bool) -> tuple[np.ndarray, np.ndarray]:
        tokens = self.encode(text)
        marked = np.zeros(len(tokens), bool)
        for start, stop in spans:
            marked[len(text[:start].encode()) : len(text[:stop].encode())] = True
        return tokens, marked


class _HuggingFace(Tokenizer):
    def __init__(self, tokenizer: Any, name: str) -> None:
        self.name, self.size, self.end_of_text = name, len(tokenizer), tokenizer.eos_token_id
        self._tokenizer = tokenizer

    def encode(self, text: str, *, special: bool = False) -> np.ndarray:
        return np.array(self._call(text, special)["input_ids"], np.int64)

    def mark(self, text: str, spans: Spans, *, special: bool) -> tuple[np.ndarray, np.ndarray]:
        if not self._tokenizer.is_fast:
            raise BadRecord(
                f"{self.name} cannot say which of its tokens are the answer's",
                help="give a tokenizer that has a tokenizer.json",
            )
        encoded = self._call(text, special, return_offsets_mapping=True)
        starts, stops = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        marked = np.zeros(len(starts), bool)
        for start, stop in spans:
            # Some tokenizers give a space no width, and place it at its end.
            marked |= (stops > start) & ((starts < stop) | (stops == stop))
        return np.array(encoded["input_ids"], np.int64), marked

    def render(self, messages: list[Message], *, prompt: bool = False, tools: Any = None) -> str:
        if not self._tokenizer.chat_template:
            return super().render(messages)
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise BadRecord(
                f"the chat template refuses the record: {error}", help="correct or remove it"
            ) from error

    def _call(self, text: str, special: bool, **options: bool) -> Any:
        return self._tokenizer(
            text, add_special_tokens=special, return_attention_mask=False, verbose=False, **options
        )


def load_tokenizer(source: str, name: str, key: str) -> Tokenizer:
    """`key` is the setting or the flag that an error blames."""
    return _HuggingFace(open_pretrained(source, key), name)


def open_pretrained(source: str, key: str) -> Any:
    """The tokenizer as transformers has it."""
    from transformers import AutoTokenizer  # takes seconds, and bytes do not need it

    help = "give a hub name, or a folder that holds tokenizer.json"
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # its back ends raise errors of many types
        note = str(error).strip().partition("\n")[0]
        message = f"cannot load the tokenizer `{source}`"
        raise UserError(message, key=key, note=note, help=help) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        # From a folder with a model's config alone, transformers makes an empty tokenizer.
        raise UserError(f"the tokenizer `{source}` has no vocabulary", key=key, help=help)
    return tokenizer
