"""The LoRA example on the real model, judged by transformers and peft."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwright.compiler import compile_program
from tests.pretrained.test_smollm2 import EXAMPLE, shardwright
from tests.support.oracle import LOSS

LORA = EXAMPLE.with_name("lora.yaml")


@torch.no_grad()
def judge(model, tokenizer, chats):
    """The mean loss of the answers, with the marker that ends each, and their logits."""
    logits, targets = [], []
    for chat in chats:
        asked = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])  # less a newline
        logits.append(model.eval()(ids[None]).logits[0, len(asked) - 1 : -1])
        targets.append(ids[len(asked) :])
    logits = torch.cat(logits)
    return torch.nn.functional.cross_entropy(logits, torch.cat(targets)).item(), logits


def test_validation_loss_falls_and_both_exports_agree_with_the_run(tmp_path):
    out, adapter, merged = (tmp_path / name for name in ("out", "adapter", "merged"))
    config = compile_program(LORA, [f"out={out}"]).config
    shardwright("run", out)
    shardwright("export", out, adapter, "--adapter")
    shardwright("export", out, merged)

    records = LORA.with_name("orders.jsonl").read_text().splitlines()
    held_out = [json.loads(line)["messages"] for line in records[-12:]]
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    base = AutoModelForCausalLM.from_pretrained(config.model.hf, dtype=torch.float32)
    before, _ = judge(base, tokenizer, held_out)
    after, by_peft = judge(peft.PeftModel.from_pretrained(base, adapter), tokenizer, held_out)
    _, by_merged = judge(AutoModelForCausalLM.from_pretrained(merged), tokenizer, held_out)
    ours = json.loads((out / "run" / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    gap, largest = (by_peft - by_merged).abs().max(), by_peft.abs().max()
    print(f"loss {before} -> {ours}, by peft {after}; logits up to {largest} differ by {gap}")

    assert ours < before / 2
    assert ours == pytest.approx(after, rel=LOSS)
    assert gap < LOSS * largest
