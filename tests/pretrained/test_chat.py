"""A real tokenizer's chat template."""

from transformers import AutoTokenizer

from shardwright.backends.runtime.data.formats import open_tokens
from shardwright.compiler import cli
from tests.data.support import write_records

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_tokens_are_transformers_own_and_only_the_answers_count(tmp_path):
    words = ["Où est la gare ?", "À gauche.\n", "Merci", " De rien 🙂"]
    chat = [{"role": ("user", "assistant")[n % 2], "content": w} for n, w in enumerate(words)]
    source = write_records(tmp_path / "chat.jsonl", [{"messages": chat}])
    assert cli.main(["data", source, "--tokenizer", NAME, "--out", str(tmp_path / "chat")]) == 0

    file, tokenizer = open_tokens(tmp_path / "chat.bin"), AutoTokenizer.from_pretrained(NAME)
    assert file.tokens.tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
    answers = file.tokens[file.mask.counts(0, len(file.tokens))].tolist()
    assert tokenizer.decode(answers) == f"{words[1]}<|im_end|>{words[3]}<|im_end|>"
