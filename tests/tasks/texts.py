"""Small tokenizers of BERT's and T5's kinds, and data opened for their tasks."""

import string
from dataclasses import asdict

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from shardwright.backends.runtime.data import open_corpus
from shardwright.compiler.config.schema import (
    Config,
    DataConfig,
    EvalConfig,
    ModelConfig,
    TrainConfig,
)
from shardwright.compiler.data import prepare_data

PAD, END, CLS, MASK = 0, 1, 3, 4
_NAMES = ["[PAD]", "</s>", "[UNK]", "[CLS]", "[MASK]", *string.ascii_lowercase]
_NAMES += [f"##{letter}" for letter in string.ascii_lowercase]
SIZE = len(_NAMES)


def _save(folder, names, frame, **specials):
    """A word is a token for each letter."""
    pieces = Tokenizer(models.WordPiece({t: n for n, t in enumerate(names)}, unk_token="[UNK]"))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    markers = [("[CLS]", CLS), ("</s>", END)]
    pieces.post_processor = processors.TemplateProcessing(frame, special_tokens=markers)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces, pad_token="[PAD]", unk_token="[UNK]", **specials
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_word_pieces(folder):
    specials = {"cls_token": "[CLS]", "sep_token": "</s>", "mask_token": "[MASK]"}
    return _save(folder, _NAMES, "[CLS] $A </s>", **specials)


def save_sentinels(folder, count=20):
    """As in T5, `<extra_id_0>` is the last token."""
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(count))]
    return _save(folder, _NAMES + sentinels, "$A </s>", eos_token="</s>")


def open_task(folder, task, *, vocab=SIZE + 20, seq_len=16, decoder=None, evaluation=(), **data):
    """Prepare the data as `compile` does, and open it as the program does."""
    config = Config(
        model=ModelConfig(task=task),
        data=DataConfig(**data),
        eval=EvalConfig(**dict(evaluation)),
        train=TrainConfig(seq_len=seq_len, decoder_seq_len=decoder),
    )
    program = folder / "program"
    prepared = prepare_data(
        config, vocab=vocab, model_tokenizer=None, scratch=program, folder=folder
    )
    settings = asdict(config)
    settings["data"] |= {"prepared": prepared.entry, "dataset": prepared.dataset}
    corpus = open_corpus(program, settings, vocab)
    corpus.description, corpus.warnings = prepared.description, prepared.warnings
    return corpus


def listed(items):
    """A Dataset of these items, as `data.dataset`."""
    return {"_target_": "builtins.list", "_args_": [items]}


def rows(sample):
    return {name: row.tolist() for name, row in sample.items()}
