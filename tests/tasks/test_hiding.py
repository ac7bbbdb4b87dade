"""Which tokens of a text are hidden, and what the model is then given."""

import itertools

import numpy as np
import pytest

from shardwright.backends.runtime.data import corruption
from shardwright.ir.diagnostics import UserError
from tests.data.support import write_megatron, write_records
from tests.support.oracle import IGNORED
from tests.tasks.texts import (
    CLS,
    END,
    MASK,
    PAD,
    SIZE,
    open_task,
    rows,
    save_sentinels,
    save_word_pieces,
)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """The `data` settings of words of 1 to 3 tokens, for each task, and those tokens."""
    folder, rng = tmp_path_factory.mktemp("text"), np.random.default_rng(0)
    words = " ".join("".join(rng.choice(list("abcdefgh"), n)) for n in rng.integers(1, 4, 15000))
    (folder / "words.txt").write_text(words)
    tokens = save_word_pieces(folder / "masked_lm")(words, add_special_tokens=False)["input_ids"]
    save_sentinels(folder / "seq2seq")

    def settings(task):
        return {"task": task, "path": str(folder / "words.txt"), "tokenizer": str(folder / task)}

    settings.tokens = tokens
    return settings


def epoch(corpus, seed=0, number=0):
    first = number * corpus.samples
    return [corpus.draw(first + index, (seed,), False) for index in range(corpus.samples)]


def is_piece(tokens):
    return (tokens >= SIZE - 26) & (tokens < SIZE)


def test_bert_sees_every_token_once_and_predicts_whole_words(tmp_path, text):
    corpus = open_task(tmp_path, seq_len=102, **text("masked_lm"))
    ids, mask, targets = (np.stack([s[name] for s in epoch(corpus)]) for name in corpus.example(0))
    hidden = targets != IGNORED
    restored = np.where(hidden, targets, ids)
    assert restored[restored > MASK].tolist() == text.tokens
    assert set(restored[:, 0]) == {CLS}
    assert set(restored[np.arange(len(mask)), mask.sum(1) - 1]) == {END}
    assert ((restored == PAD) == (mask == 0)).all()
    assert not hidden[restored <= MASK].any()

    assert set(hidden[:-1].sum(1)) == {15}
    goes_on = is_piece(restored[:, 2:])  # A sample's first token may be the rest of a word.
    assert (hidden[:, 2:] == hidden[:, 1:-1])[goes_on].all()
    shares = (ids[hidden] == MASK).mean(), (ids == targets)[hidden].mean()
    assert shares == pytest.approx((0.8, 0.1), abs=0.02)
    assert ids.max() < SIZE  # The model's spare rows are no replacements.
    assert "15% of the text is hidden" in corpus.description


def test_t5s_targets_fill_the_gaps_in_its_input(tmp_path, text):
    corpus, restored = open_task(tmp_path, seq_len=101, decoder=32, **text("seq2seq")), []
    for sample in map(rows, epoch(corpus)):
        *source, closing = sample["ids"][: sum(sample["attention_mask"])]
        *target, last = [token for token in sample["targets"] if token != IGNORED]
        assert (closing, last) == (END, END)
        assert sample["decoder_ids"] == [PAD, *target] + [PAD] * (31 - len(target))
        sentinels = [token for token in source if token >= SIZE]
        assert sentinels == list(range(SIZE + 19, SIZE + 19 - len(sentinels), -1))
        assert not any(min(pair) >= SIZE for pair in itertools.pairwise(source))
        spans = np.split(target, [target.index(each) for each in sentinels])[1:]
        filling = {span[0]: span[1:].tolist() for span in spans}
        restored += [token for each in source for token in filling.get(each, [each])]
    assert restored == text.tokens


@pytest.mark.parametrize(
    ("chances", "expected"),
    [
        (corruption.short_spans(3), np.array([6, 3, 2]) / 11),
        (corruption.geometric_spans(10), [*(0.2 * 0.8**n for n in range(9)), 0.8**9]),
    ],
)
def test_the_lengths_of_spans(chances, expected):
    free, random = np.ones(400_000, bool), corruption.random_for(0)
    hidden = corruption.choose_hidden(free, ~free, 0.015, chances, random)
    lengths = np.diff(np.flatnonzero(np.diff(hidden, prepend=False, append=False)))[::2]
    assert hidden.sum() == 6000
    assert (np.bincount(lengths) / len(lengths))[1 : len(expected) + 1] == pytest.approx(
        expected, abs=0.03
    )


def test_a_sample_that_would_overflow_the_decoder_hides_less(tmp_path, text):
    corpus = open_task(tmp_path, seq_len=101, decoder=20, **text("seq2seq"))
    targets = np.stack([sample["targets"] for sample in epoch(corpus)])[:-1]
    hidden = ((targets > MASK) & (targets < SIZE)).sum(1)
    assert ((targets == END).sum(1) == 1).all()
    assert hidden.min() < hidden.max() == 15


@pytest.mark.parametrize("task", ["masked_lm", "seq2seq"])
def test_what_is_hidden_follows_the_seed_and_the_epoch(tmp_path, text, task):
    def opened(name, **changes):
        settings = {"seq_len": 100, "evaluation": {"fraction": 0.1}, **text(task), **changes}
        return open_task(tmp_path / name, **settings)

    def first(corpus, seed=0, epoch=0):
        return rows(corpus.draw(epoch * corpus.samples, (seed,), False))

    corpus, again = opened("one"), opened("two")
    assert first(corpus) == first(again)
    assert first(corpus) not in (first(corpus, seed=1), first(corpus, epoch=1))
    assert rows(corpus.held_out.example(3)) == rows(again.held_out.example(3))
    others = opened("rate", mask_rate=0.2), opened("span", mask_span=2)
    assert corpus.fingerprint() == again.fingerprint()
    assert corpus.fingerprint() not in [other.fingerprint() for other in others]


@pytest.mark.parametrize("pack", [True, False])
def test_a_prompt_and_the_markers_between_records_are_never_hidden(tmp_path, text, pack):
    records = write_records(tmp_path / "a.jsonl", [{"prompt": "a a a ", "completion": "b b"}] * 9)
    settings = text("masked_lm") | {"path": records, "mask_rate": 0.9, "pack": pack}
    samples = list(map(rows, epoch(open_task(tmp_path, **settings))))
    assert {token for sample in samples for token in sample["targets"]} == {IGNORED, MASK + 2}
    assert {sum(sample["attention_mask"]) for sample in samples} == {7} or pack


@pytest.mark.parametrize(("given", "mask", "warnings"), [(None, 49, 1), (40, 40, 0)])
def test_without_a_tokenizer_the_last_token_is_the_mask(tmp_path, given, mask, warnings):
    path = write_megatron(tmp_path / "tokens", [[7] * 400])
    corpus = open_task(tmp_path, "masked_lm", vocab=50, seq_len=400, path=path, mask_token=given)
    assert np.argsort(np.bincount(corpus.example(0)["ids"]))[-2] == mask
    assert len(corpus.warnings) == warnings


@pytest.mark.parametrize(
    ("task", "tokenizer", "changes", "cause"),
    [
        ("masked_lm", "masked_lm", {"seq_len": 2}, "room for the tokenizer's markers alone"),
        ("masked_lm", "masked_lm", {"mask_token": 999}, "needs token 999"),
        ("masked_lm", "seq2seq", {}, "the tokenizer has no mask token"),
        ("seq2seq", "masked_lm", {"vocab": SIZE}, "the tokenizer has no sentinels"),
        ("seq2seq", "seq2seq", {"seq_len": 101, "decoder": 19}, "decoder_seq_len=20 or more"),
        ("seq2seq", "seq2seq", {"seq_len": 1000}, "20 sentinels are too few"),
    ],
)
def test_refusals(tmp_path, text, task, tokenizer, changes, cause):
    with pytest.raises(UserError, match=cause):
        open_task(tmp_path, **text(tokenizer) | {"task": task} | changes)
