"""Small pictures of a disc, a ring, a plus or a cross, in any place and colour."""

import torch
from torch import Tensor
from torch.utils.data import Dataset


class Shapes(Dataset):
    def __init__(self, count: int, size: int = 16) -> None:
        self.count, self.size = count, size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor | int]:
        generator = torch.Generator().manual_seed(index)
        centre = self.size * (0.35 + 0.3 * torch.rand(2, generator=generator))
        places = torch.arange(self.size) + 0.5
        y, x = (places[:, None] - centre[0]).abs(), (places - centre[1]).abs()
        distance, radius = torch.hypot(x, y), self.size / 3
        strokes = [distance < radius, distance > radius - 2, x.minimum(y) < 1, (x - y).abs() < 1]
        label = index % len(strokes)
        colour = 0.5 + torch.rand(3, 1, 1, generator=generator)
        noise = 0.1 * torch.randn(3, self.size, self.size, generator=generator)
        return {"image": colour * (strokes[label] & (distance < radius)) + noise, "label": label}
