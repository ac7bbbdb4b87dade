"""Loads small models, and reads their starting weights as a rank would."""

import json
import runpy
import textwrap

import torch

from shardwright.backends.runtime.initial import InitialWeights
from shardwright.compiler.config.schema import ModelConfig
from shardwright.compiler.models import load_model

HEADER = "import copy, math\nimport numpy as np\nimport torch\nfrom torch import nn\n"

TINY = {
    "llama": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 3,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 48},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    },
    "mixtral": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 2,
    },
}


def tiny_huggingface(family, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = TINY[family] | {"vocab_size": 101, "bos_token_id": 1, "eos_token_id": 2} | changes
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))


def source_of(body):
    """A file whose `Net` has `body` as its constructor."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    start = "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    return f"{HEADER}{start}{body}\n"


def load_net(folder, body, **settings):
    (folder / "nets.py").write_text(source_of(body))
    return load_model(ModelConfig(module={"_target_": "nets.Net"}, **settings), folder)


def plain_net(folder):
    """The module that `load_net` wrote there, constructed in plain PyTorch."""
    torch.manual_seed(0)
    return runpy.run_path(str(folder / "nets.py"))["Net"]()


def load_huggingface(folder, **settings):
    return load_model(ModelConfig(hf=str(folder), **settings), folder)


def write_files(model, folder):
    for name, content in model.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def layout_entries(model):
    buffers = dict(model.module.named_buffers())
    tensors = dict(model.module.named_parameters()) | buffers
    entries = {
        name: {
            "shape": list(tensors[name].shape),
            "dtype": str(tensors[name].dtype).removeprefix("torch."),
            "role": "buffer" if name in buffers else "trainable",
            **entry,
        }
        for name, entry in model.entries.items()
    }
    return json.loads(json.dumps(entries))


def initial_weights(model, folder, seed=0, weights=None):
    write_files(model, folder / "out")
    settings = {"train": {"seed": seed}, "model": {"weights": weights and str(weights)}}
    return InitialWeights(folder / "out", settings)


def starting_state(model, folder, seed=0, weights=None):
    initial = initial_weights(model, folder, seed, weights)
    return {
        name: initial.read(name, entry, (0,) * len(entry["shape"]), tuple(entry["shape"]))
        for name, entry in layout_entries(model).items()
    }


def tensors_of(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


def assert_same_distribution(ours, plain, name):
    """A two-sample Kolmogorov-Smirnov test, which a right answer fails once in a million."""
    assert ours.shape == plain.shape, name
    assert torch.equal(ours == 0, plain == 0), name
    ours, plain = (each.detach().flatten().float().sort().values for each in (ours, plain))
    points = torch.cat([ours, plain])
    below = [torch.searchsorted(each, points, right=True) for each in (ours, plain)]
    assert (below[0] - below[1]).abs().max() / len(ours) <= 3.8 / len(ours) ** 0.5, name
