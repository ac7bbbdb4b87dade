"""Which tokens of a text are hidden, and what stands in their place, by Megatron-LM's rules."""

from collections.abc import Sequence

import numpy as np

from ..seeds import derive

Random = np.random.RandomState
"""Unlike a `Generator`, it is promised to draw the same numbers in every release of NumPy."""

MASKED, REPLACED = 0.8, 0.1
"""The shares of BERT's hidden tokens that become the mask, and any token. The rest stay."""
SPAN_END = 0.2
"""The chance that a span of T5's ends after each word."""


def random_for(*key: int | str) -> Random:
    return Random(np.random.PCG64(derive("corruption", *key)))


def short_spans(longest: int) -> np.ndarray:
    """BERT's chances of 1, 2, ... words in a span: inverse to their number."""
    weights = 1 / np.arange(1, longest + 1)
    return weights / weights.sum()


def geometric_spans(longest: int) -> np.ndarray:
    """T5's: geometric, and whatever would be longer is the longest."""
    chances = (1 - SPAN_END) ** np.arange(longest)
    chances[:-1] *= SPAN_END
    return chances


def choose_hidden(
    free: np.ndarray,
    continues: np.ndarray,
    rate: float,
    chances: np.ndarray,
    random: Random,
    room: int | None = None,
    most_spans: int | None = None,
) -> np.ndarray:
    """True for spans of whole words that make up `rate` of the `free` tokens.

    `continues` marks the tokens that go on with a word. Spans are tried from each word in a random
    order, and shortened to what is left. Their tokens and one more for each fit in `room`.
    """
    hidden, free = np.zeros(len(free), bool), free.copy()
    joined = continues & free & np.concatenate([[False], free[:-1]])
    bounds = [*np.flatnonzero(~joined).tolist(), len(free)]
    words = len(bounds) - 1
    left = max(1, round(rate * int(free.sum())))
    room, spans = 2 * left if room is None else room, most_spans or left
    lengths = random.choice(len(chances), words, p=chances) + 1
    for word, length in zip(random.permutation(words).tolist(), lengths.tolist(), strict=True):
        if (most := min(left, room - 1)) < 1 or not spans:
            break
        start, end = bounds[word], min(word + length, words)
        while bounds[end] - start > most:
            end -= 1
        if (size := bounds[end] - start) and free[start : start + size].all():
            hidden[start : start + size], free[start : start + size] = True, False
            left, room, spans = left - size, room - size - 1, spans - 1
    return hidden


def with_masks(
    tokens: np.ndarray, hidden: np.ndarray, mask: int, vocab: int, random: Random
) -> np.ndarray:
    draws = random.random_sample(len(tokens))
    others = random.randint(vocab, size=len(tokens), dtype=np.int64)
    shown = np.select([draws < MASKED, draws < MASKED + REPLACED], [mask, others], tokens)
    return np.where(hidden, shown, tokens)


def with_sentinels(
    tokens: np.ndarray, hidden: np.ndarray, sentinels: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The text with a sentinel in place of each run of hidden tokens, and the runs after theirs."""
    begins = hidden & ~np.concatenate([[False], hidden[:-1]])
    used = np.array(sentinels[: begins.sum()], np.int64)
    source = tokens.copy()
    source[begins] = used
    return source[begins | ~hidden], np.insert(tokens[hidden], np.flatnonzero(begins[hidden]), used)
