"""One class: built, classified, compiled, and trained beside the plain model."""

import copy
import re
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM

from shardwright.compiler import UserError
from shardwright.compiler.trace.experts import expert_modules
from tests.support import oracle
from tests.support.division import layer_division
from tests.support.ranks import run_program
from tools.families.tiny import tiny_config

LAYOUT = "tp=2 pp=2"
FOR_EXPERTS = "dp=2 ep=2"
"""Added for a model with transformers' experts interface."""
STEPS = 2
SEQUENCE = 12

Kind = Literal["dense", "experts", "recurrent"]
Status = Literal["matches", "compiles", "refused", "no plain model", "wrong", "crashed"]

_RESAVE = "save_original_format=False"
_EXPERTS = re.compile(r"Experts|Mo[Ee](Block|Layer|MLP)?$|Router$")
_RECURRENT = re.compile(r"Mamba|Mixer$|Delta|Recurrent(Block)?$|LSTM|Rwkv|L\w+ingAttention$|Conv$")


@dataclass(frozen=True)
class Result:
    kind: Kind = "dense"
    """Until there is evidence of another kind."""
    status: Status = "no plain model"
    cause: str = ""
    details: str = ""
    split: float | None = None
    """The share of the layers' matmul FLOPs that is divided between the ranks."""
    collectives: int = 0
    """The most in one layer's forward."""


def attempt(model_type: str, folder: Path, *, train: bool) -> Iterator[Result]:
    """Yields, before each stage, what the result is if the process dies in it."""
    result = Result()
    try:
        yield result
        torch.manual_seed(0)
        module = AutoModelForCausalLM.from_config(tiny_config(model_type), dtype=torch.float32)
        yield (result := replace(result, kind=_kind(module.modules())))
        oracle.randomize(module)
        result = replace(result, kind=_kind(_run_plainly(copy.deepcopy(module))))
        module.save_pretrained(folder / "hf")
        case = oracle.Case(
            folder, module, {"hf": str(folder / "hf")}, STEPS, SEQUENCE, global_batch=4
        )

        yield (result := replace(result, status="crashed"))
        layout = [LAYOUT, FOR_EXPERTS] if expert_modules(module) else [LAYOUT]
        try:
            compiled = case.compile(folder / "out", *layout)
        except UserError as error:
            if _RESAVE not in (error.help or ""):
                raise
            module.save_pretrained(folder / "hf", save_original_format=False)
            result = replace(result, cause=f"once saved with `{_RESAVE}`")
            compiled = case.compile(folder / "out", *layout)
        division = layer_division(compiled)
        yield (
            result := replace(result, split=division.share, collectives=len(division.collectives))
        )
        if train:
            run_program(folder / "out")
            outcomes = oracle.read_outcome(folder / "out"), case.reference(compiled.config)
            result = replace(result, status="wrong")
            oracle.assert_same(*outcomes, module)
        yield replace(result, status="matches" if train else "compiles")
    except UserError as error:
        place = "".join(f" ({Path(at.file).name}:{at.line})" for at in error.locations[:1])
        cause = error.message.replace(str(folder), "") + (place if ".py:" in place else "")
        yield replace(result, status="refused", cause=cause, details=traceback.format_exc())
    except Exception as error:  # noqa: BLE001 (whatever it is, it is the result)
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        yield replace(result, cause=cause, details=traceback.format_exc())


def _run_plainly(module: Any) -> list[torch.nn.Module]:
    """Check that the model trains on token ids alone. Returns the modules that take part."""
    ran: list[torch.nn.Module] = []
    ids = torch.randint(oracle.VOCAB, (2, SEQUENCE))
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: ran.append(m)):
        logits = module.train()(ids).logits
    if logits.shape != (*ids.shape, oracle.VOCAB) or not logits.isfinite().all():
        raise ValueError(f"it gives no finite logits for each token, but {list(logits.shape)}")
    logits.sum().backward()
    if not torch.equal(module(ids).logits, logits):
        raise ValueError("its logits differ from one call to the next")
    return ran


def _kind(modules: Iterable[torch.nn.Module]) -> Kind:
    names = {type(module).__name__ for module in modules}
    if any(map(_EXPERTS.search, names)):
        return "experts"
    return "recurrent" if any(map(_RECURRENT.search, names)) else "dense"
