"""Datasets of named tensors, and models that return their own loss."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 5


class Pictures:
    """Items 0 and 1 have no label and no worth, so a whole micro-batch has weight 0."""

    def __init__(self, count=24, keys=("image", "label"), as_tuple=False):
        self.count, self.keys, self.as_tuple = count, keys, as_tuple

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        image, counts = torch.randn(3, 8, 8, generator=generator), index > 1 and index % 5 != 3
        item = {
            **dict.fromkeys(["image", "pixel_values"], image),
            "input_ids": torch.randint(31, (6,), generator=generator),
            "attention_mask": (torch.arange(6) <= index % 6).long(),
            "label": index % CLASSES,
            "labels": index % CLASSES if counts else -100,
            "worth": counts * (0.1 + index % 7) / 9,
            "unused": torch.zeros(64, 64).numpy(),
        }
        return tuple(map(item.get, self.keys)) if self.as_tuple else {k: item[k] for k in self.keys}


class Spoilt(Pictures):
    def __init__(self, fault, at):
        super().__init__()
        self.fault, self.at = fault, at

    def __getitem__(self, index):
        item = super().__getitem__(index)
        faults = {
            "missing": {"image": item["image"]},
            "extra": {**item, "mask": True},
            "shape": {**item, "image": item["image"][:, 1:]},
            "dtype": {**item, "image": item["image"].double()},
            "text": {**item, "label": "cat"},
            "none": None,
            "class": {**item, "label": CLASSES},
        }
        return faults[self.fault] if index == self.at else item


class Classifier(nn.Module):
    """`returns` names the method that makes its result."""

    def __init__(self, returns="by_worth", layers=4, width=16):
        super().__init__()
        self.returns = returns
        self.patches = nn.Conv2d(3, width, 4, stride=4)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.places = nn.Parameter(torch.zeros(5, width))
        self.layers = nn.Sequential(*(_layer(width) for _ in range(layers)))
        self.head = nn.Linear(width, CLASSES)
        self.register_buffer("rarity", torch.linspace(0.5, 3, CLASSES))

    def logits(self, images):
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(images), -1, -1), patches], 1) + self.places
        return self.head(self.layers(x)[:, 0])

    def forward(self, batch):
        return getattr(self, self.returns)(self.logits(batch["image"]), batch)

    def by_worth(self, logits, batch):
        losses, worth = F.cross_entropy(logits, batch["label"], reduction="none"), batch["worth"]
        return (losses * worth).sum() / worth.sum(), worth.sum()

    def by_rarity(self, logits, batch):
        return F.cross_entropy(logits, batch["labels"], self.rarity, label_smoothing=0.1)

    def clamped(self, logits, batch):
        counts = (batch["labels"] >= 0).type_as(logits)
        errors = logits.square().mean(-1) * counts
        return SimpleNamespace(loss=0.5 * (errors.sum() / counts.sum().clamp(min=1)))

    def over_samples(self, logits, batch):
        return {"loss": F.mse_loss(logits, batch["worth"][:, None].expand_as(logits))}

    def by_shape(self, logits, batch):
        return {"loss": logits.abs().mean()[None], "weight": torch.ones_like(logits).sum()}

    def only_logits(self, logits, batch):
        return logits

    def with_logits(self, logits, batch):
        return logits.mean(), logits

    def summed(self, logits, batch):
        return F.cross_entropy(logits, batch["label"], reduction="sum"), len(logits)

    def half_summed(self, logits, batch):
        return 0.5 * logits.square().sum()

    def penalised(self, logits, batch):
        return (logits[:, 0] * batch["label"]).sum() / batch["label"].sum() + logits.square().mean()

    def unlabelled(self, logits, batch):
        return logits.square().mean()

    def in_fp64(self, logits, batch):
        return (batch["image"].double().flatten(1)[:, :2] @ logits).mean()

    def nothing(self, logits, batch):
        return {"logits": logits}

    def by_confidence(self, logits, batch):
        return logits.mean(), (logits > 0).sum()

    def by_chance(self, logits, batch):
        return logits.mean(), torch.rand(())

    def by_debt(self, logits, batch):
        return logits.mean(), -batch["label"].sum()

    def misnamed(self, logits, batch):
        return F.cross_entropy(logits, batch["class"])

    def branching(self, logits, batch):
        return logits.mean() if batch["label"].sum() > 0 else logits.sum()


class ByName(Classifier):
    def forward(self, image, label, temperature=2.0):
        return F.cross_entropy(self.logits(image) / temperature, label), len(label)


def _layer(width):
    return nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, "gelu", batch_first=True)
