"""What pretrain_bert.py and pretrain_t5.py make of the data."""

from shardwright.compiler.importers.megatron.flags import copy, is_on
from shardwright.compiler.importers.translation import (
    REQUIRED,
    Translation,
    Verdict,
    count,
    number,
    text,
)


def translate_hiding(source: Translation, task: str) -> None:
    copy(source, "--mask-prob", "data.mask_rate", number, 0.15)
    if source.get(name := "--short-seq-prob", number, 0.1):
        source.refuse(name, "samples are cut from the stream of tokens, and none is made shorter")
    else:
        source.skip("no sample is made shorter", name)
    if task == "seq2seq":
        copy(source, "--decoder-seq-length", "train.decoder_seq_len", count, REQUIRED)
    elif is_on(source, name := "--bert-no-binary-head"):
        source.skip("this is what always happens", name)
    else:
        source.refuse("the binary head", "there is no sentence-order loss, and no token types")

    if source.values.get("--tokenizer-type") == "HuggingFaceTokenizer":
        copy(source, "--tokenizer-model", "data.tokenizer", text, REQUIRED)
    elif "--mock-data" not in source:
        source.settings["data.tokenizer"] = REQUIRED
        detail = "it gives the markers and the words; set data.tokenizer to its hub name or folder"
        source.record(Verdict.OPEN, "the tokenizer", detail)
