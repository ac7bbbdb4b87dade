from pathlib import Path

import torch

from shardwright.compiler.config import load_configs
from shardwright.compiler.dsl import build_model
from shardwright.compiler.strategy import resolve_strategy

EXAMPLE = Path(__file__).with_name("example.sw")
SMALL_GPT = "model: {spec: gpt, args: {layers: 4, hidden: 16, heads: 2}}\n"


def build(text, **args):
    Path("net.sw").write_text(text)
    return build_model("net.sw", args)


def token_ids(vocab=11, batch=2, length=6):
    return torch.randint(vocab, (batch, length), generator=torch.Generator().manual_seed(0))


def randomise(model):
    """Moves biases off 0 and gains off 1, where a mix-up between them would not show."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def resolve(statements=None, *overrides, yaml="", model=SMALL_GPT):
    """The strategy of a config whose strategy file holds `statements`."""
    if statements is not None:
        Path("plan.sw").write_text(f"strategy {{\n{statements}\n}}\n")
        model += "strategy: plan.sw\n"
    Path("run.yaml").write_text(model + yaml)
    return resolve_config("run.yaml", overrides)


def resolve_config(conf, overrides=()):
    (loaded,) = load_configs(conf, overrides)
    with loaded.locating(), torch.device("meta"):
        module = build_model(loaded.config.model.spec, loaded.config.model.args)
        return resolve_strategy(loaded, module)
