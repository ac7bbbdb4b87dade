"""A program beside `torch.optim.Muon`, on the very gradients that the program computed."""

import copy
import importlib
import json
from collections import defaultdict

import torch

from shardwright.compiler.check.measure import assemble
from shardwright.compiler.check.messages import Piece
from tests.support.oracle import Outcome, assert_same, is_matrix, read_outcome
from tests.support.ranks import run_program

MUON = "optimizer.name=muon optimizer.lr=0.02 optimizer.weight_decay=0.1"


def recording(train):
    """Each step's unscaled gradients as this rank owns them, and the matrices it orthogonalised."""
    optimizer = importlib.import_module("runtime.optimizer").Optimizer
    muon = importlib.import_module("runtime.muon").Muon
    step, orthogonalise, steps, taken = optimizer.step, muon._orthogonalise, [], []

    def recorded_step(self, loss):
        scale = self.loss_scale.value.clone() if self.loss_scale else 1
        pieces = [
            (share.name, Piece(box.offsets, box.view(share.grads.read()) / scale))
            for share in self._model.shares
            if share.grads
            for box in share.boxes
        ]
        result = step(self, loss)
        steps.append(pieces if result.grad_norm.isfinite() else None)
        return result

    def recorded(self, matrix, values):
        taken.append((matrix.name, matrix.place))
        orthogonalise(self, matrix, values)

    optimizer.step, muon._orthogonalise = recorded_step, recorded
    train()
    return steps, taken


class Replay:
    """torch's optimizers on whole parameters. Each matrix of a stack is a parameter to them."""

    def __init__(self, module, out):
        self.module = copy.deepcopy(module)
        self.weights = {name: p.detach() for name, p in self.module.named_parameters()}
        entries = json.loads((out / "layout.json").read_text())["parameters"]
        options = json.loads((out / "settings.json").read_text())["optimizer"]
        self.by_muon = {name for name in self.weights if entries[name].get("muon")}
        self.parts = {name: self._parts(name, each) for name, each in self.weights.items()}
        lr, decay = options["lr"], options["weight_decay"]
        keys = "momentum", "nesterov", "ns_steps", "ns_coefficients", "adjust_lr_fn"
        matrices = [part for name in self.by_muon for part in self.parts[name]]
        rest = [
            {"params": parts, "weight_decay": decay * is_matrix(name, parts[0])}
            for name, parts in self.parts.items()
            if name not in self.by_muon
        ]
        shaping = {key: options[key] for key in keys}
        self.optimizers = [
            torch.optim.Muon(matrices, lr * options["muon_lr_scale"], decay, **shaping)
        ]
        self.optimizers += [torch.optim.AdamW(rest, lr, options["betas"], options["eps"])]

    def _parts(self, name, tensor):
        return list(tensor.view(-1, *tensor.shape[-2:])) if name in self.by_muon else [tensor]

    def follow(self, out, *argv, around=recording, strict=True):
        """Run the program, step alike, and compare. Returns what each rank orthogonalised."""
        ranks = run_program(out, *argv, around=around, strict=strict)
        start = copy.deepcopy(self.module)
        for step in zip(*(steps for steps, _ in ranks), strict=True):
            if step[0] is not None:
                self._step(step)
        run = argv[argv.index("--run-dir") + 1] if "--run-dir" in argv else "run"
        weights = read_outcome(out, run).weights
        assert_same(Outcome([], [], weights), Outcome([], [], self.weights), start)
        return [taken for _, taken in ranks]

    def _step(self, ranks):
        pieces = defaultdict(list)
        for rank, recorded in enumerate(ranks):
            for name, piece in recorded:
                pieces[name].append((rank, piece))
        for name in pieces:
            whole = assemble(self.weights[name].shape, pieces[name]).values
            for part, gradient in zip(self.parts[name], self._parts(name, whole), strict=True):
                part.grad = gradient
        for optimizer in self.optimizers:
            optimizer.step()
