"""Data files as other tools write them, and a loader on one rank."""

import json
import struct
from contextlib import nullcontext
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from shardwright.backends.runtime.data import Loader, open_corpus
from shardwright.backends.runtime.mesh import Axis
from shardwright.compiler.config.schema import Config, DataConfig, EvalConfig, TrainConfig
from shardwright.compiler.data import prepare_data

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<e>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_megatron(prefix, documents, dtype="<u2"):
    """Each document is a list of tokens, or a tuple of such lists: its sequences."""
    documents = [each if isinstance(each, tuple) else (each,) for each in documents]
    sequences = [np.array(sequence, dtype) for each in documents for sequence in each]
    prefix.with_suffix(".bin").write_bytes(b"".join(map(bytes, sequences)))
    firsts = np.cumsum([0, *map(len, documents)])
    write_index(prefix, [len(each) for each in sequences], firsts, dtype)
    return str(prefix)


def write_index(prefix, lengths, firsts, dtype):
    code = {"u1": 1, "<i4": 4, "<i8": 5, "<f4": 7, "<u2": 8}[dtype]
    sizes = np.array(lengths, "<i8") * np.dtype(dtype).itemsize
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts)))
        for values, kind in ((lengths, "<i4"), (sizes.cumsum() - sizes, "<i8"), (firsts, "<i8")):
            file.write(np.asarray(values, kind).data)


def write_llm_c(path, tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.array([magic, version, len(tokens)] + [0] * 253, "<i4")
    path.write_bytes(bytes(header) + bytes(np.array(tokens, dtype)))
    return str(path)


def write_bare(path, tokens):
    np.array(tokens, "<u2").tofile(path)
    return str(path)


def write_records(path, records):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))
    return str(path)


def save_tokenizer(folder, template=TEMPLATE):
    """One token for each byte but " y"; `<s>` goes before a text, and `<e>` ends it."""
    names = ["<e>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġy"]
    bpe = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("Ġ", "y")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<e>", bos_token="<s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


class OneRank(SimpleNamespace):
    """A mesh as the loader sees it."""

    device = torch.device("cpu")
    together = nullcontext

    def __getitem__(self, name):
        return getattr(self, name)

    @property
    def data(self):
        return self.dp


def load(folder, *, seq_len=4, batch=1, seed=0, vocab=1000, evaluation=(), **data):
    """Prepare the data as `compile` does, and open it as the program does."""
    config = Config(
        data=DataConfig(**{"shuffle": False, **data}),
        eval=EvalConfig(**dict(evaluation)),
        train=TrainConfig(seq_len=seq_len, micro_batch=batch, global_batch=batch, seed=seed),
    )
    program = folder / "program"
    prepared = prepare_data(
        config, vocab=vocab, model_tokenizer=None, scratch=program, folder=folder
    )
    settings = asdict(config)
    settings["data"] |= {"prepared": prepared.entry, "dataset": prepared.dataset}
    loader = Loader(OneRank(dp=Axis()), open_corpus(program, settings, vocab), settings)
    loader.description, loader.settings = prepared.description, settings
    return loader


def take(loader, field, steps=None):
    """A field of each sample, for an epoch or for some steps."""
    rows, loader.position = [], 0
    for step in range(steps or loader.corpus.samples):
        rows += getattr(loader.batch(step)[0], field).tolist()
        loader.advance()
    return rows
