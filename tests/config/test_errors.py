"""Each mistake's whole message. After a deliberate change, run with UPDATE_GOLDEN=1."""

import os
from pathlib import Path

import pytest

from shardwright.compiler.config import load_configs
from shardwright.compiler.config.search_path import RECIPES
from shardwright.ir.diagnostics import UserError

GOLDEN = Path(__file__).with_name("errors.txt")
GPT = "model: {spec: gpt}\n"

FILES = {
    "unknown key": GPT + "train:\n  setps: 5",
    "unknown section": GPT + "paralel: {}",
    "key in the wrong section": GPT + "train:\n  lr: 0.1",
    "key like no other": GPT + "train:\n  xyzzy: 1",
    "dotted key": GPT + "parallel.dp: 2",
    "no space after a colon": GPT + "parallel:\n  dp:2",
    "group outside defaults": GPT + "optimizer: sgd",
    "wrong type": GPT + "train:\n  steps: many",
    "fraction for a count": GPT + "parallel: {dp: 1.5}",
    "truth for a count": GPT + "parallel: {dp: yes}",
    "None for null": GPT + "train: {grad_clip: None}",
    "empty value": GPT + "train:\n  steps:",
    "out of range": GPT + "optimizer:\n  betas: [0.9, 1.0]",
    "not finite": GPT + "optimizer: {lr: .nan}",
    "wrong length": GPT + "optimizer: {betas: [0.9]}",
    "wrong choice": GPT + "optimizer: {name: AdamX}",
    "group without match": GPT + "optimizer:\n  groups:\n    - lr_scale: 2",
    "unknown key in a group": GPT + "optimizer:\n  groups:\n    - {match: a, lr_scal: 2}",
    "Muon's setting for adamw": GPT + "optimizer: {nesterov: false}",
    "no model": "",
    "two models": "model:\n  spec: gpt\n  hf: a/b",
    "arguments for hf": "model:\n  hf: a/b\n  args: {layers: 2}",
    "momentum for adamw": GPT + "optimizer: {momentum: 0.9}",
    "floor of a constant rate": GPT + "optimizer: {min_lr: 1e-5}",
    "floor above the rate": GPT + "optimizer: {schedule: cosine, min_lr: 1}",
    "two warm-ups": GPT + "optimizer:\n  warmup_steps: 5\n  warmup_ratio: 0.1",
    "size without a unit": GPT + "memory: {budget: 80}",
    "size in an unknown unit": GPT + "memory: {host_budget: 80 gigs}",
    "size with a comma": GPT + "memory:\n  budget: 1,5 GB",
    "size of nothing": GPT + "cluster: {device_memory: 0}",
    "negative size": GPT + "memory: {budget: -4GiB}",
    "share for a size": GPT + "memory: {budget: 90%}",
    "list for a size": GPT + "memory: {budget: [1GB, 2GB]}",
    "auto without a budget": GPT + "memory: {recompute: auto, host_budget: 1TB}",
    "reductions in the other precision": GPT + "train: {precision: bf16, reduce_precision: fp16}",
    "16-bit reductions of fp32": GPT + "train: {reduce_precision: bf16}",
    "loss scale for bf16": GPT + "train:\n  precision: bf16\n  loss_scale: {dynamic: false}",
    "loss scale below its floor": GPT + "train: {precision: fp16, loss_scale: {initial: 0.5}}",
    "missing file": GPT + "strategy: plan.sw",
    "duplicate key": GPT + "train:\n  steps: 1\n  steps: 2",
    "tab": "model:\n\tspec: gpt",
    "indentation": "model:\n    spec: gpt\n  args: {}",
    "unclosed bracket": "model: {spec: gpt\n",
    "bare pattern": GPT + "optimizer:\n  groups:\n    - match: *.bias",
    "code fence": "```yaml\n" + GPT + "```",
    "two documents": GPT + "---\n" + GPT,
    "not a mapping": "- model",
    "tag": "model: !include other.yaml",
    "value inside itself": "model: &m {args: *m}",
    "not UTF-8": GPT + "out: caf\udce9",
    "control character": GPT + "out: \x01",
    "unresolved interpolation": GPT + "train:\n  steps: ${train.seqlen}",
    "malformed interpolation": GPT + "out: ${train",
    "circular interpolation": GPT + "train:\n  steps: ${train.seed}\n  seed: ${train.steps}",
    "unset variable": GPT + "out: ${oc.env:SHARDWRIGHT_UNSET}",
    "value left open": GPT + "train:\n  steps: ???",
    "missing default": "defaults:\n  - bsae",
    "missing option": "defaults:\n  - optimizer: sdg",
    "defaults not a list": "defaults: base",
    "defaults in a cycle": "defaults: [m]",
    "mistake in an included file": "defaults: [base]\n" + GPT,
}
COMMAND_LINES = [
    "parallel.tpp=2",
    "+parallel.tpp=2",
    "paralel.tp=2",
    "lr=0.1",
    "train.steps=0",
    "train.steps",
    "train.steps.x=1",
    "train.steps=[1",
    "+train.steps=5",
    "~train.grad_clip",
    "~train.steps=1",
    "parallel.tp=1,2",
    "parallel.zero=4",
    "cluster.device=gpu",
    "memory.offload=cpu",
    "optimizer=sdg",
    "optimizer=3",
    "model=org/name",
    "cluster=./absent.yaml",
    "model.hf=./absent",
    "out=",
]


def message(conf, *overrides, multirun=False):
    with pytest.raises(UserError) as caught:
        load_configs(conf, overrides, multirun=multirun)
    return str(caught.value)


def test_messages(write):
    write("base.yaml", "train: {seed: -1}")
    write("plans.sw")
    messages = {}
    for name, text in FILES.items():
        Path("m.yaml").write_bytes(text.encode(errors="surrogateescape"))
        messages[name] = message("m.yaml")
    for argument in COMMAND_LINES:
        messages[argument] = message("demo", argument).replace(str(RECIPES), "recipes")
    messages["interval"] = message("demo", "optimizer.lr=interval(0,1)", multirun=True)
    messages["misspelt recipe"] = message("deno")
    messages["misspelt file"] = message("base.yml")
    messages["mapping"] = message({"model": {"spec": "gpt"}, "train": {"steps": 0}})

    text = "\n".join(f"# {name}\n{text}\n" for name, text in messages.items())
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(text, encoding="utf-8")
    assert text == GOLDEN.read_text(encoding="utf-8")
