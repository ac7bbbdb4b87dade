from types import SimpleNamespace

import pytest
import torch

from shardwright.compiler.config import load_configs
from shardwright.compiler.config.schema import ClusterConfig
from shardwright.compiler.config.sizes import SizeError, format_size, parse_size
from shardwright.compiler.machine import device_memory, host_memory, planned_device

SIZES = {
    "70GiB": 70 * 2**30,
    "70Gi": 70 * 2**30,
    "70 GB": 70 * 10**9,
    "70\N{NO-BREAK SPACE}GB": 70 * 10**9,
    "70G": 70 * 10**9,
    "80gb": 80 * 10**9,
    "1.5TB": 15 * 10**11,
    "4.35GB": 4_350_000_000,  # 4.35 * 1e9 is just below, in floating point
    ".5 gib": 2**29,
    "512MiB": 2**29,
    "1kB": 1000,
    "80B": 80,
    "7e10": 7 * 10**10,
    "7.0E+10": 7 * 10**10,
    "70000000000": 7 * 10**10,
    "70_000_000_000": 7 * 10**10,
}


@pytest.mark.parametrize(("text", "nbytes"), SIZES.items())
def test_sizes(text, nbytes):
    assert parse_size(text) == parse_size(f" {text}\t") == nbytes


@pytest.mark.parametrize("text", ["70 GB", "7e10", "70_000_000_000", "1kB"])
def test_a_size_survives_yaml_the_command_line_and_config_yaml(write, text):
    write("m.yaml", f"model: {{spec: gpt}}\nmemory:\n  budget: {text}")
    (loaded,) = load_configs("m.yaml", [f"memory.host_budget={text}"])
    write("again.yaml", loaded.to_yaml())
    (again,) = load_configs("again.yaml")
    for memory in (loaded.config.memory, again.config.memory):
        assert parse_size(memory.budget) == parse_size(memory.host_budget) == SIZES[text]


@pytest.mark.parametrize(
    "text",
    [80, 0.9, 0, "0GB", "-1GB", "0.1B", "", "GB", "70GBB", "1,500MB", "1 000 MB", "inf", "1e999"],
)
def test_what_is_no_size(text):
    with pytest.raises(SizeError):
        parse_size(text)


@pytest.mark.parametrize(("nbytes", "text"), [(70 * 2**30, "75.2 GB"), (250_600.4, "250.6 kB")])
def test_messages_use_decimal_units(nbytes, text):
    assert format_size(nbytes) == text


@pytest.mark.parametrize(
    ("gpus", "cluster", "device", "memory"),
    [
        ([], {}, "cpu", host_memory()),
        ([], {"device": "cuda"}, "cuda", None),
        ([], {"device": "cuda", "device_memory": "32GB"}, "cuda", 32 * 10**9),
        ([80, 40], {}, "cuda", 40),
        ([80], {"device": "cpu"}, "cpu", host_memory()),
        ([80], {"device_memory": "1GiB"}, "cuda", 2**30),
    ],
    ids=["no gpu", "unknown gpu", "described gpu", "smallest gpu", "cpu beside a gpu", "other gpu"],
)
def test_the_device_is_the_configs_or_this_machines(monkeypatch, gpus, cluster, device, memory):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: SimpleNamespace(total_memory=gpus[i])
    )
    assert planned_device(ClusterConfig(**cluster)) == device
    assert device_memory(ClusterConfig(**cluster)) == memory
