"""Heads that part from their embedding, in the weights that are read and in those exported."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from shardwright.compiler.export import export
from tests.lora.support import adapted, logits_of, our_name, peft_twin
from tests.support.oracle import read_outcome
from tests.support.ranks import run_program
from tests.tasks.support import task_case

pytestmark = pytest.mark.thorough


def test_a_t5_with_a_head_of_its_own_keeps_it(tmp_path, out):
    case = task_case(tmp_path, "t5", num_layers=1)
    path = tmp_path / "hf/model.safetensors"
    state = load_file(path)
    state["lm_head.weight"] = 0.1 * torch.randn_like(state["shared.weight"])
    save_file(state, path, {"format": "pt"})
    case.module.config.update({"tie_word_embeddings": False, "scale_decoder_outputs": False})
    case.module.config.save_pretrained(tmp_path / "hf")
    case.module = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf")

    case.check(out, "pp=2")
    export(out, tmp_path / "export")
    opened = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export")
    trained = read_outcome(out).weights
    assert not torch.equal(trained["lm_head.weight"], trained["shared.weight"])
    for name, parameter in opened.named_parameters():
        assert torch.equal(parameter, trained[name]), name


def test_an_adapter_on_berts_decoder_is_merged_and_its_bias_kept(tmp_path, out):
    case = adapted(task_case(tmp_path, "bert", num_hidden_layers=1), targets=["decoder"])
    case.compile(out)
    run_program(out)
    twin, trained = peft_twin(case, out), read_outcome(out).weights
    twin.load_state_dict(
        {n: trained[our_name(n)] for n in twin.state_dict() if "lora_" in n}, False
    )
    export(out, tmp_path / "export")
    opened = AutoModelForMaskedLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(logits_of(opened), logits_of(twin))
