import os
import shutil
import subprocess
import sys

import pytest

from bench.measure import ROOT, Failed, Measurement
from bench.memory import nvme
from bench.memory.context import longest
from bench.memory.session import Residency, by_stage
from bench.rank import peak_file


def test_a_rank_reports_its_own_peak_and_status(tmp_path):
    """This process holds torch, and is far larger than the rank."""
    size = 40 * 10**6
    program = f"held = b'x' * {size}; raise SystemExit(3)"
    command = [sys.executable, "-m", "bench.rank", tmp_path, sys.executable, "-c", program]
    assert subprocess.call(command, cwd=ROOT, env=os.environ | {"RANK": "1"}) == 3
    assert size < int(peak_file(tmp_path, 1).read_text()) < 2 * size


@pytest.mark.parametrize(
    ("mesh", "expected"),
    [
        ({"pp": 2, "dp": 2}, [Residency(100, 120, 2), Residency(200, 230, 3)]),
        ({"dp": 2, "pp": 2}, [Residency(100, 230, 3), Residency(200, 210, 4)]),
    ],
)
def test_each_rank_is_held_to_its_own_stage(mesh, expected):
    full, empty = Measurement([], [], [110, 120, 230, 210]), Measurement([], [], [1, 2, 3, 4])
    assert by_stage(mesh, [100, 200], full, empty) == expected


@pytest.mark.parametrize(("peak", "passes"), [(134, False), (136, True), (164, True), (166, False)])
def test_the_plan_may_err_in_neither_direction(peak, passes):
    assert Residency(planned=100, peak=peak, empty=50).as_planned == passes


@pytest.mark.parametrize(("most", "expected"), [(64, 64), (127, 64), (640, 640), (1023, 960)])
def test_bisection_finds_the_last_length_that_fits(most, expected):
    assert longest(range(64, 1025, 64), lambda length: length <= most) == expected


def test_the_end_of_the_search_is_no_result():
    with pytest.raises(Failed, match="raise --longest"):
        longest(range(64, 1025, 64), lambda length: True)


def test_the_final_save_is_left_out_of_the_page_cache(tmp_path, monkeypatch):
    meminfo, metrics = tmp_path / "meminfo", tmp_path / "metrics.jsonl"
    monkeypatch.setattr(nvme, "MEMINFO", meminfo)
    meminfo.write_text("MemFree: 900 kB\nCached: 10 kB\n")
    cache = nvme.PageCache(steps=2)
    for steps_done, cached in enumerate([12, 15, 800]):
        metrics.write_text("{}\n" * steps_done)
        meminfo.write_text(f"Cached: {cached} kB\n")
        cache.sample(metrics)
    assert cache.growth == 5 * 1024


def test_a_small_disk_is_refused_before_the_launch(tmp_path):
    nvme.check_room(tmp_path, 1)
    with pytest.raises(Failed, match="pass --folder"):
        nvme.check_room(tmp_path, shutil.disk_usage(tmp_path).total + 1)
