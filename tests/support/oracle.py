"""The judge of every layout: the user's unmodified module, trained by plain PyTorch."""

import copy
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from shardwright.backends.runtime.checkpoint import CheckpointReader, find_checkpoint
from shardwright.compiler import compile_program
from tests.support.balance import balance_term
from tests.support.ranks import run_program

LOSS, GRAD_NORM, UPDATE = 2e-5, 2e-4, 1e-3
"""The standard tolerances, all relative."""
VOCAB = 101
END_OF_TEXT, IGNORED = 2, -100
MASKED = f"data.mask_documents=true data.end_of_text={END_OF_TEXT}"


@dataclass
class Outcome:
    losses: list
    grad_norms: list
    weights: dict


@dataclass
class Case:
    """A model with its starting weights and data, in a folder."""

    folder: Path
    module: torch.nn.Module
    model: dict
    """The config's `model` section."""
    steps: int = 3
    seq_len: int = 12
    global_batch: int = 8
    vocab: int = VOCAB
    lr: float = 0.1
    counted: torch.Tensor | None = None
    """For each sample and position, whether its target counts. None is all of them."""
    _references: dict = field(default_factory=dict)

    def __post_init__(self):
        count = self.steps * self.global_batch * self.seq_len + 1
        self.tokens = np.random.default_rng(0).integers(self.vocab, size=count, dtype=np.uint16)
        self.tokens.tofile(self.folder / "tokens.bin")

    def as_documents(self, folder):
        """The same model on documents of 1 token and more, with few targets in some samples."""
        rng, samples = np.random.default_rng(1), self.steps * self.global_batch
        shares = rng.random((samples, 1))
        shares[: self.global_batch // 4] = 0  # A whole micro-batch has none.
        counted = torch.from_numpy(rng.random((samples, self.seq_len)) < shares)
        case = replace(self, folder=folder, counted=counted, _references={})
        case.tokens[rng.random(len(case.tokens)) < 0.2] = END_OF_TEXT
        return case

    def data(self):
        """The config's `data` section."""
        if self.counted is None:
            return {"path": str(self.folder / "tokens.bin"), "shuffle": False}
        parts = samples_of(self.tokens, self.seq_len, self.counted)
        tensors = [{"_target_": "torch.tensor", "data": part.tolist()} for part in parts]
        dataset = {"_target_": "torch.utils.data.TensorDataset", "_args_": tensors}
        return {"dataset": dataset, "shuffle": False}

    def compile(self, out, *settings, strategy=None):
        config = {
            "model": self.model,
            "train": {
                "steps": self.steps,
                "seq_len": self.seq_len,
                "micro_batch": 2,
                "global_batch": self.global_batch,
                "grad_clip": None,
            },
            "optimizer": {"name": "sgd", "lr": self.lr},
            "data": self.data(),
        }
        if strategy:
            config["strategy"] = f"{out}.sw"
            is_block = strategy.startswith("strategy")
            Path(f"{out}.sw").write_text(strategy if is_block else f"strategy {{\n{strategy}\n}}\n")
        path = self.folder / "model.yaml"
        path.write_text(json.dumps(config))
        return compile_program(path, [*overrides(out, *settings), f"out={out}"])

    def check(self, out, *settings, strategy=None, strict=True):
        """Compile, train, and hold the result against the plain model's."""
        compiled = self.compile(out, *settings, strategy=strategy)
        run_program(out, strict=strict)
        assert_same(read_outcome(out), self.reference(compiled.config), self.module)
        return compiled

    def reference(self, config):
        key = repr((config.optimizer, replace(config.train, micro_batch=1), config.data))
        if key not in self._references:
            self._references[key] = train_plainly(self.module, self.tokens, config, self.counted)
        return self._references[key]


def expand(overrides):
    """Lets a test write `"dp=2 zero=3 recompute=full"`."""
    sections = {
        **dict.fromkeys(["recompute", "budget", "loss_chunk"], "memory"),
        **dict.fromkeys(["optimizer", "params", "activations"], "memory.offload"),
        **dict.fromkeys(["micro_batch", "precision", "z_loss", "balance_loss"], "train"),
        "attention": "backend",
    }
    words = [word for override in overrides for word in override.split()]
    return [
        w if "." in w.split("=")[0] else f"{sections.get(w.split('=')[0], 'parallel')}.{w}"
        for w in words
    ]


def overrides(out, *settings):
    """`expand`, with a folder beside `out` for what goes to disk."""
    words = expand(settings)
    on_disk = any(word.endswith("=nvme") for word in words)
    return [*[f"memory.offload.path={out}.offload"] * on_disk, *words]


def randomize(module, seed=0):
    """Zero biases and unit norms would hide a term that is lost or doubled."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(parameter + 0.1 * noise if parameter.ndim < 2 else 0.1 * noise)
    return module


def hugging_face_case(folder, config, **options):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    module = randomize(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    module.save_pretrained(folder / "hf")
    return Case(folder, module, {"hf": str(folder / "hf")}, **options)


def module_case(folder, module, model, **options):
    """`model` is the config section that builds `module`."""
    state = randomize(module).state_dict()
    save_file({name: t.clone().contiguous() for name, t in state.items()}, folder / "w.safetensors")
    return Case(folder, module, {**model, "weights": str(folder / "w.safetensors")}, **options)


def samples_of(tokens, length, counted=None):
    """The ids and the targets."""
    rows = torch.from_numpy(tokens.astype(np.int64)).unfold(0, length + 1, length)
    ids, targets = rows[:, :-1].contiguous(), rows[:, 1:]
    return ids, targets if counted is None else targets.masked_fill(~counted, IGNORED)


def plain_logits(module, ids, data):
    """A row for each token. With masked documents, the module sees one at a time."""
    pieces = [ids]
    if data.mask_documents:
        ends = [(row[:-1] == data.end_of_text).nonzero()[:, 0] + 1 for row in ids]
        pieces = [
            p for row, at in zip(ids, ends, strict=True) for p in row[None].tensor_split(at, 1)
        ]
    return torch.cat([getattr(out, "logits", out).flatten(0, 1) for out in map(module, pieces)])


def train_plainly(module, tokens, config, counted=None):
    parts = samples_of(tokens, config.train.seq_len, counted)
    ids, targets = (part.split(config.train.global_batch)[: config.train.steps] for part in parts)

    def predict(module, step):
        return plain_logits(module, ids[step], config.data)

    return train_on(module, config, targets, predict)


def is_matrix(name, parameter):
    """The biases of a layer's experts are stacked, and vectors all the same."""
    return parameter.ndim >= 2 and not name.endswith("_proj_bias")


def train_on(module, config, targets_by_step, predict):
    """`predict(module, step)` gives a row of logits for each of a step's targets."""
    module, train, options = copy.deepcopy(module).train(), config.train, config.optimizer
    groups = [
        {
            "params": [p for n, p in module.named_parameters() if is_matrix(n, p) == decays],
            "weight_decay": decay,
        }
        for decays, decay in ((True, options.weight_decay), (False, 0.0))
    ]
    if options.name == "sgd":
        optimizer = torch.optim.SGD(groups, options.lr, momentum=options.momentum)
    else:
        optimizer = torch.optim.AdamW(groups, options.lr, tuple(options.betas), options.eps)
    outcome = Outcome([], [], {})
    for step, targets in enumerate(targets_by_step):
        with balance_term(module, targets, train.balance_loss) as balance:
            logits, targets = predict(module, step), targets.flatten()
        loss = objective = F.cross_entropy(logits, targets, ignore_index=IGNORED)
        if train.z_loss:
            objective = (
                loss + train.z_loss * logits[targets != IGNORED].logsumexp(-1).square().mean()
            )
        optimizer.zero_grad()
        (objective + balance()).backward()
        # In fp64: torch's own fp32 norm of a large tensor is off by more than the tolerance.
        grads = [p.grad for p in module.parameters() if p.grad is not None]
        norm = torch.stack([grad.double().norm() for grad in grads]).norm()
        if train.grad_clip:
            torch.nn.utils.clip_grads_with_norm_(module.parameters(), train.grad_clip, norm.float())
        optimizer.step()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(norm.item())
    outcome.weights = {name: p.detach() for name, p in module.named_parameters()}
    return outcome


def read_outcome(out, run="run"):
    lines = Path(out, run, "metrics.jsonl").read_text().splitlines()
    metrics = [json.loads(line) for line in lines]
    reader = CheckpointReader(find_checkpoint(Path(out, run)))
    weights = {name: reader.read(name) for name in reader.weights}
    return Outcome([m["loss"] for m in metrics], [m["grad_norm"] for m in metrics], weights)


def assert_same(actual, expected, start):
    np.testing.assert_allclose(actual.losses, expected.losses, rtol=LOSS, err_msg="loss")
    np.testing.assert_allclose(
        actual.grad_norms, expected.grad_norms, rtol=GRAD_NORM, err_msg="norm"
    )
    for name, before in start.named_parameters():
        update = (expected.weights[name] - before).norm()
        error = (actual.weights[name] - expected.weights[name]).norm()
        # An update that is truly zero, as a key bias's is, leaves only rounding.
        rounding = torch.finfo(torch.float32).eps * before.norm()
        assert error <= UPDATE * update + rounding, (
            f"{name}: off by {error} in an update of {update}"
        )
