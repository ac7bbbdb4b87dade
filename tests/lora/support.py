"""peft as the judge of adapters."""

import copy
import json
from dataclasses import replace

import peft
import torch

from shardwright.backends.runtime.initial import InitialWeights
from tests.support.oracle import assert_same, read_outcome
from tests.support.ranks import run_program


def adapted(case, **lora):
    return replace(case, model={**case.model, "lora": {"rank": 3, "alpha": 12, **lora}})


def roles(out):
    entries = json.loads((out / "layout.json").read_text())["parameters"]
    return {name: entry["role"] for name, entry in entries.items()}


def our_name(name):
    return name.replace(".base_layer.", ".").replace(".default.", ".")


def peft_twin(case, out):
    """The case's module with peft's adapters, which start where the program's do."""
    layout, settings = (json.loads((out / f"{n}.json").read_text()) for n in ("layout", "settings"))
    entries, lora, end = layout["parameters"], settings["model"]["lora"], ".lora_A.weight"
    targets = [name.removesuffix(end) for name in entries if name.endswith(end)]
    is_gpt2 = any("c_attn" in target for target in targets)
    config = peft.LoraConfig(
        r=lora["rank"], lora_alpha=lora["alpha"], target_modules=targets, fan_in_fan_out=is_gpt2
    )
    twin = peft.inject_adapter_in_model(config, copy.deepcopy(case.module))
    for name, parameter in twin.named_parameters():
        if our_name(name).endswith(end):
            entry = entries[our_name(name)]
            start = InitialWeights(out, settings).read(
                our_name(name), entry, (0, 0), entry["shape"]
            )
            parameter.data.copy_(start)
    return twin


def check_against_peft(case, out, *settings, strategy=None):
    compiled = case.compile(out, *settings, strategy=strategy)
    run_program(out)
    return compiled, assert_trained_as_peft(case, compiled, read_outcome(out))


def train_twin(case, compiled):
    """peft's model at its start, and what plain training makes of it."""
    judge = copy.copy(case)
    judge.module, judge._references = peft_twin(case, compiled.out), {}
    return judge.module, judge.reference(compiled.config)


def assert_trained_as_peft(case, compiled, ours):
    """Returns peft's trained model."""
    twin, expected = train_twin(case, compiled)
    ours.weights = {name: ours.weights[our_name(name)] for name in expected.weights}
    assert_same(ours, expected, twin)
    twin.load_state_dict(expected.weights, strict=False)
    return twin


def logits_of(module):
    with torch.no_grad():
        output = module.eval()(torch.arange(24).view(2, 12))
    return getattr(output, "logits", output)


def frozen_of(case):
    return {name: p for name, p in case.module.named_parameters() if not p.requires_grad}


def assert_exact(weights, case):
    for name, expected in frozen_of(case).items():
        assert weights[name].dtype == torch.float32 and torch.equal(weights[name], expected), name
