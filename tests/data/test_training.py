"""Masked targets and the user's Dataset in compiled programs, against the plain model."""

import copy
import json
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

from shardwright.ir.diagnostics import UserError
from tests.data.support import load, take, write_records
from tests.support.oracle import Outcome, assert_same, read_outcome
from tests.support.ranks import run_program


def train_plainly(case, samples):
    """From each sample's tokens and labels, unpadded and one at a time."""
    module = copy.deepcopy(case.module)
    optimizer, outcome = torch.optim.SGD(module.parameters(), case.lr), Outcome([], [], {})
    counts = []
    for step in range(case.steps):
        total, count = 0, 0
        for tokens, labels in samples[step * case.global_batch :][: case.global_batch]:
            logits = module(torch.tensor([tokens[:-1]])).logits[0]
            total += F.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
            count += sum(label != -100 for label in labels[1:])
        optimizer.zero_grad()
        (loss := total / max(count, 1)).backward()
        optimizer.step()
        counts.append(count)
        outcome.losses.append(loss.item())
        norms = [p.grad.double().norm() for p in module.parameters()]
        outcome.grad_norms.append(torch.stack(norms).norm().item())
    outcome.weights = {name: p.detach() for name, p in module.named_parameters()}
    return outcome, counts


@pytest.mark.parametrize("layout", ["dp=2 tp=2 zero=1", "dp=2 pp=2 micro_batch=1 loss_chunk=5"])
def test_the_loss_is_the_mean_over_the_steps_answers(family, tmp_path, out, layout):
    """Ranks and micro-batches hold unequal counts, and step 2's answers are all cut off."""
    case = family("llama")
    sizes = [(1, 12), (1, 11), (11, 1), (13, 2), (2, 3), (9, 9), (3, 1), (4, 4)]
    sizes = [*sizes, *[(13, 1)] * 8, *sizes[::-1]]
    records = [
        {"prompt": "ABCDEFGHIJKLM"[:asked], "completion": f"{n}9876543210!?"[:answer]}
        for n, (asked, answer) in enumerate(sizes)
    ]
    path = write_records(tmp_path / "chat.jsonl", records)
    case.compile(out, layout, f"data.path={path} data.pack=false data.overlong=truncate")
    run_program(out)

    pairs = [(list(each["prompt"].encode()), list(each["completion"].encode())) for each in records]
    samples = [((p + c)[:13], ([-100] * len(p) + c)[:13]) for p, c in pairs]
    expected, counts = train_plainly(case, samples)
    assert_same(read_outcome(out), expected, case.module)
    lines = (out / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == counts == [36, 0, 36]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(("overlong", "count"), [("split", 10), ("truncate", 4), ("drop", 2)])
def test_targets_are_counted_after_the_cut(tmp_path, pack, overlong, count):
    pairs = [("abcdef", "12"), ("abc", "123456"), ("abc", "12")]
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    path = write_records(tmp_path / "a.jsonl", records)
    loader = load(tmp_path, path=path, pack=pack, overlong=overlong)
    assert f"({count} count in the loss)" in loader.description


def test_data_whose_answers_are_all_cut_off_is_refused(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "abcde", "completion": "12"}] * 2)
    with pytest.raises(UserError, match=r"(?s)no target.*a\.jsonl.*raise train.seq_len"):
        load(tmp_path, path=path, pack=False, overlong="truncate")


STORIES = """
import json
import torch

class Stories(torch.utils.data.Dataset):
    def __init__(self, path):
        with open(path) as file:
            self.items = json.load(file)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        from shaping.labels import as_item

        return as_item(*self.items[index])
"""


def test_a_dataset_trains_after_its_program_and_its_data_have_moved(family, tmp_path, out):
    case = copy.copy(family("llama"))
    case.folder = tmp_path / "project"
    (case.folder / "shaping").mkdir(parents=True)
    (case.folder / "stories.py").write_text(STORIES)
    (case.folder / "shaping/labels.py").write_text(
        "def as_item(ids, labels):\n    return {'input_ids': ids, 'labels': labels}\n"
    )
    rows = [torch.randint(101, (3 + n % 11,)).tolist() for n in range(24)]
    samples = [(row, [-100, -100, *row[2:]]) for row in rows]
    (case.folder / "items.json").write_text(json.dumps(samples))
    case.compile(out, "dp=2 data.path=null data.dataset={_target_:stories.Stories,path:items.json}")

    moved = out.rename(tmp_path / "moved")
    (case.folder / "items.json").rename(tmp_path / "items.json")
    shutil.rmtree(case.folder)
    run_program(moved, f"data.dataset={{path:{tmp_path}/items.json}}")
    assert_same(read_outcome(moved), train_plainly(case, samples)[0], case.module)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Loads a dataset of two items, each the value of an expression."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(item, base="Dataset", **settings):
        sys.modules.pop("mine", None)
        (tmp_path / "mine.py").write_text(
            f"import random, numpy, torch\nclass Items(torch.utils.data.{base}):\n"
            "    __iter__ = None\n    def __len__(self): return 2\n"
            f"    def __getitem__(self, index): return {item}\n"
        )
        return load(tmp_path, dataset={"_target_": "mine.Items"}, **settings)

    yield make
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    "item",
    [
        "[1, 2, 3]",
        "(torch.arange(1, 4),)",
        "numpy.array([1, 2], 'uint16'), torch.tensor([2, 3])",
        "{'input_ids': [9, 1, 2, 3, 9, 9, 9], 'attention_mask': [0, 1, 1, 1, 0, 0, 0]}",
    ],
)
def test_the_forms_of_an_item(dataset, item):
    loader = dataset(item)
    assert take(loader, "ids", 1) == [[1, 2, 0, 0]]
    assert take(loader, "targets", 1) == [[2, 3, -100, -100]]


def test_a_random_item_depends_on_the_seed_and_the_epoch_alone(dataset):
    item = "[random.randrange(999), numpy.random.randint(999), torch.randint(999, ()).item(), 0]"
    loader, state = dataset(item), torch.get_rng_state()
    rows = take(loader, "ids", 4)
    assert rows == take(loader, "ids", 4) and len({row[2] for row in rows}) == 4
    assert torch.equal(state, torch.get_rng_state())
    assert take(dataset(item, seed=1), "ids", 4) != rows


@pytest.mark.parametrize(
    ("item", "base", "message"),
    [
        ("1 / 0", "Dataset", "item 0 of `mine.Items`: ZeroDivisionError.*\n.*0/mine.py:5"),
        ("[1] * 6", "Dataset", "has 5 targets, but train.seq_len is 4"),
        ("[1, 1000]", "Dataset", "token 1000"),
        ("'text'", "Dataset", "not tokens"),
        ("[1, 2]", "IterableDataset", "cannot be read by index"),
    ],
    ids=["raises", "long", "vocabulary", "text", "iterable"],
)
def test_a_dataset_that_cannot_be_used_is_refused_when_compiling(dataset, item, base, message):
    with pytest.raises(UserError, match=message):
        dataset(item, base)
