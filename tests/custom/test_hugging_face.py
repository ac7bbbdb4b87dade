"""transformers' classifiers, which return their own loss."""

import peft
import pytest
import torch
import transformers
from transformers import BertConfig, ViTConfig

from shardwright.compiler import cli
from shardwright.compiler.summary import print_summary
from shardwright.ir.diagnostics import UserError
from tests.custom import nets
from tests.custom.support import CustomCase
from tests.lora.support import logits_of, roles
from tests.support.division import layer_division
from tests.support.oracle import randomize
from tests.support.ranks import run_program
from tests.support.thorough import thorough

_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_labels": nets.CLASSES,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
VIT, BERT = "ViTForImageClassification", "BertForSequenceClassification"
_PICTURES = ViTConfig(**_SIZES, image_size=8, patch_size=4), ["pixel_values", "labels"]
_TEXTS = BertConfig(**_SIZES, vocab_size=31), ["input_ids", "attention_mask", "labels"]


def saved_case(folder, name):
    config, keys = _PICTURES if name.startswith("ViT") else _TEXTS
    module = randomize(getattr(transformers, name)(config))
    module.save_pretrained(folder / "hf")
    model = {"task": "custom", "hf": str(folder / "hf")}
    return CustomCase(folder, module, model, dataset={"keys": keys})


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        thorough(VIT, "tp=2 sequence=true"),
        thorough(VIT, "dp=2 tp=2 pp=2 zero=3 sequence=true"),
        thorough(BERT, "tp=2 pp=2"),
    ],
)
def test_a_classifier_matches_the_plain_model(tmp_path, out, name, layout):
    assert not layer_division(saved_case(tmp_path, name).check(out, layout)).whole


@pytest.mark.parametrize(
    ("saved", "name", "fresh"),
    [
        ("BertForMaskedLM", BERT, {"bert.pooler.dense", "classifier"}),
        thorough(VIT, VIT, {"classifier"}),
    ],
)
def test_a_new_head_starts_fresh_and_is_exported(tmp_path, out, saved, name, fresh, capsys):
    case = saved_case(tmp_path, saved)
    changes = f"model.config.architectures=[{name}] model.config.num_labels=7"
    compiled = case.compile(out, changes, "optimizer.lr=0 train.steps=1")
    assert {each.rpartition(".")[0] for each in compiled.model.new_head} == fresh
    print_summary(compiled)
    assert "start fresh" in " ".join("".join(capsys.readouterr()).split())
    run_program(out)
    assert cli.main(["export", str(out / "run"), str(tmp_path / "export")]) == 0
    tuned, report = getattr(transformers, name).from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not any(report.values())
    assert tuned.classifier.weight.shape[0] == 7
    assert tuned.classifier.weight.std() > 0
    for key, value in case.module.base_model.state_dict().items():
        assert torch.equal(tuned.base_model.state_dict()[key], value)


def test_a_new_head_is_trained_beside_adapters_and_goes_with_them(tmp_path, out):
    changes = f"model.config.architectures=[{BERT}] model.config.num_labels=7 model.lora.rank=2"
    case = saved_case(tmp_path, "BertForMaskedLM")
    with pytest.raises(UserError, match="every target of the adapters starts fresh"):
        case.compile(out, changes, "model.lora.targets=[classifier]")
    case.compile(out, changes, "model.lora.targets=[query,classifier] train.steps=2")
    assert roles(out)["classifier.weight"] == roles(out)["bert.pooler.dense.bias"] == "trainable"
    run_program(out)
    for folder, flags in (("merged", []), ("adapter", ["--adapter"])):
        assert cli.main(["export", str(out / "run"), str(tmp_path / folder), *flags]) == 0
    described = peft.PeftConfig.from_pretrained(tmp_path / "adapter")
    assert described.base_model_name_or_path == case.model["hf"]
    load = getattr(transformers, BERT).from_pretrained
    adapted = peft.PeftModel.from_pretrained(
        load(tmp_path / "hf", num_labels=7), tmp_path / "adapter"
    )
    torch.testing.assert_close(logits_of(adapted), logits_of(load(tmp_path / "merged")))
