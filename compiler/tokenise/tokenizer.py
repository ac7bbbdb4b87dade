"""The two ways from text to tokens: a Hugging Face tokenizer, or one token for each byte."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.ir.diagnostics import UserError

BYTE_VALUES = 256
Spans = Sequence[tuple[int, int]]
"""Ranges of characters."""
Message = dict[str, Any]


class BadRecord(UserError):
    """Whoever knows the record's file and line adds them."""


@dataclass(frozen=True, kw_only=True)
class Specials:
    """The tokens of a tokenizer that are not plain text."""

    taken: int = 0
    """The tokens below this have a meaning. 0 if that is not known."""
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    """It puts these two around a text."""
    all: Sequence[int] = ()
    pad: int | None = None
    mask: Sequence[int] = ()
    """One or none."""
    sentinels: Sequence[int] = ()
    pieces: Sequence[int] = ()
    """WordPiece's tokens that go on with a word, such as `##ing`."""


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

    def encode_target(self, text: str) -> np.ndarray:
        """As a decoder is to write it, which some tokenizers spell otherwise than a source."""
        return self.encode(text, special=True)

    def specials(self) -> Specials:
        return Specials()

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

    def encode_target(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer(text_target=text, verbose=False)["input_ids"], np.int64)

    def specials(self) -> Specials:
        tokenizer, vocabulary = self._tokenizer, self._tokenizer.get_vocab()
        framed = self._call("a", True, return_special_tokens_mask=True)
        tokens, is_added = framed["input_ids"], framed["special_tokens_mask"]
        numbered = (re.fullmatch(r"<extra_id_(\d+)>", token) for token in vocabulary)
        sentinels = {int(found[1]): vocabulary[found[0]] for found in numbered if found}
        model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
        prefix = getattr(model, "continuing_subword_prefix", None)
        return Specials(
            taken=self.size,
            before=tokens[: is_added.index(0)],
            after=tokens[len(tokens) - is_added[::-1].index(0) :],
            all=sorted(set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}),
            pad=tokenizer.pad_token_id,
            mask=[] if tokenizer.mask_token_id is None else [tokenizer.mask_token_id],
            sentinels=[sentinels[number] for number in sorted(sentinels)],
            pieces=sorted(n for t, n in vocabulary.items() if prefix and t.startswith(prefix)),
        )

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
