"""`shardwright inspect`, on a folder that has been moved away from where it was compiled."""

import json
import shutil
import tarfile
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest

from shardwright.backends.pictures import graph_dot, has_graphviz, render_svg
from shardwright.compiler import compile_program
from shardwright.compiler.cli import main
from shardwright.compiler.inspect.names import abbreviate
from shardwright.ir.text import parse_ir

needs_graphviz = pytest.mark.skipif(not has_graphviz(), reason="Graphviz is not installed")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    compile_program("demo", ["parallel.zero=2", "model.args.vocab=257", f"out={folder}/first"])
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def inspect(program, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(flags="", status=0, out=program):
        assert main(["inspect", str(out), *flags.split()]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_the_plan(inspect):
    plan = rows(inspect())
    assert "mesh dp=2 x tp=2 x pp=2 = 8 ranks, ZeRO-2, 1f1b schedule" in plan
    assert {"stage 0 embedding, blocks.{0,1}", "stage 1 blocks.{2,3}, head"} < set(plan)
    assert "stage 0" not in inspect("--stage 1")


def test_the_ir_of_a_pass_a_stage_and_a_module(inspect, program):
    assert inspect("--ir tensor") == next(program.glob("ir/*-tensor.ir")).read_text()
    stage = inspect("--ir --stage 1")
    assert "stage 1 {" in stage and "call blocks.2" in stage
    assert "stage 0" not in stage and "blocks.1" not in stage and "block embedding" not in stage
    module = parse_ir(inspect("--ir tensor --module blocks.1.down"))
    assert list(module.parameters) == ["blocks.1.down.weight", "blocks.1.down.bias"]
    kinds = [op.kind for op in module.blocks["layer"].ops() if op.kind != "weight"]
    assert kinds == ["linear", "all_reduce", "add"]


def test_a_diff_shows_what_a_pass_did(inspect):
    diff = inspect("--diff tensor --module blocks.*.down")
    assert diff == inspect("--diff precision tensor --module blocks.*.down")
    assert [line[0] for line in diff.splitlines() if "all_reduce" in line] == ["+"]
    assert inspect("--diff fold fold").startswith("The IR is the same")


def test_parameters_and_collectives(inspect):
    _, tied = rows(inspect("--parameters --module tokens"))
    placement = "dimension 0 split over tp, padded; ZeRO-2 over 2 ranks"
    assert tied == f"0,1 tokens.weight f32[257, 64] [129, 64] {placement}"
    listed = rows(inspect("--collectives --stage 1 --module blocks.*.down"))
    row = "1 all_reduce tp, 2 ranks 65.5 kB 4 forward blocks.{2,3}.down `linear` sums over a split"
    assert any(line.startswith(row) for line in listed)
    assert not any("qkv" in line or "pp," in line for line in listed)


@needs_graphviz
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_picture_has_a_layers_two_all_reduces(inspect, phase):
    inspect(f"--graph layer.svg --module blocks.0 --phase {phase}")
    assert svg_texts(Path("layer.svg").read_text()).count("all_reduce over tp") == 2


@needs_graphviz
def test_names_and_source_lines_cannot_break_the_picture():
    graph = parse_ir(
        "block b {\n forward(%x: f32[2]) {\n"
        """  @ 'a<"&>' (m.py:1 'x["a"] < 2 \\\\')\n  %y: f32[2] = neg(%x)\n  return %y\n }\n}\n"""
        "call c: b\n"
    )
    assert 'neg (a<"&>)' in svg_texts(render_svg(graph_dot(graph)))


def test_without_graphviz_there_is_still_dot(inspect, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs Graphviz" in inspect("--graph graph.svg", status=2)
    assert not Path("graph.svg").exists()
    inspect("--graph graph.dot")
    assert "all_reduce over tp" in Path("graph.dot").read_text()


def test_the_trace_has_each_run_after_the_one_it_needs(inspect):
    assert "relative work" in inspect("--trace step.json")
    events = json.loads(Path("step.json").read_text())["traceEvents"]
    slices = {(e["tid"] - 1, e["name"]): e for e in events if e["ph"] == "X"}
    first = [(0, name) for name in ("F 0", "F 1", "B 0", "B 1")]
    second = [(1, name) for name in ("F 0", "B 0", "F 1", "B 1")]
    assert list(slices) == first + second
    for chain in (first, second, [first[0], *second, first[3]]):
        for a, b in pairwise(slices[key] for key in chain):
            assert a["ts"] < a["ts"] + a["dur"] <= b["ts"]
    assert sum(event["ph"] == "s" for event in events) == 4


def test_on_a_known_cluster_the_trace_ends_at_the_predicted_time(inspect, out):
    compiled = compile_program("demo", ["cluster=selene", "parallel.zero=3", f"out={out}"])
    assert "time predicted" in inspect("--trace step.json", out=out)
    events = json.loads(Path("step.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    seconds = compiled.manifest["predicted"]["step_seconds"]
    assert max(event["ts"] + event["dur"] for event in slices) == round(seconds * 1e6)
    assert {"F 0", "all_gather", "exchange", "update"} < {event["name"] for event in slices}
    for a, b in pairwise(slices):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"]


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--ir tensr", "did you mean `tensor`?"),
        ("--diff trace", "nothing comes before"),
        ("--diff a b c", "one or two passes"),
        ("--stage 2", "choose from 0 to 1"),
        ("--stage -1", "no stage -1"),
        ("--ir trace --stage 0", "belongs to no stage"),
        ("--ir --module blocks.0.dwn", "did you mean `blocks.0.down`?"),
        ("--ir --module blocks.0 --stage 1", "is not on stage 1"),
        ("--module blocks.0", "--module goes with"),
        ("--ir --phase backward", "go with --graph"),
        ("--graph g.png", ".dot or .svg"),
        ("--graph g.dot --after fold --phase backward", "choose from forward"),
        ("--trace mine.json", "exists already"),
        ("--trace mine.json/step.json", "cannot write"),
    ],
)
def test_wrong_input_is_refused_and_nothing_is_written(inspect, flags, words):
    Path("mine.json").write_text("mine")
    assert words in inspect(flags, status=2)
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["manifest.json", "settings.json", "ir/*-overlap.ir"])
def test_a_file_that_is_cut_short_is_named(inspect, program, out, name):
    path = next(shutil.copytree(program, out).glob(name))
    path.write_bytes(path.read_bytes()[:100])
    assert path.name in inspect(status=2, out=out)


def test_ir_that_parses_but_names_no_bucket_is_refused(inspect, program, out):
    path = next(shutil.copytree(program, out).glob("ir/*-overlap.ir"))
    path.write_text(path.read_text().replace("sum_tied(tokens.weight", "sum_tied(other"))
    assert path.name in inspect("--collectives", status=2, out=out)


def test_a_released_programs_folder_opens(inspect, out):
    with tarfile.open(Path(__file__).parents[1] / "released/0.1.0/program.tar.xz") as archive:
        archive.extractall(out, filter="data")
    assert "stage 0" in inspect(out=out)
    assert "relative work" in inspect("--trace step.json", out=out)


def test_numbered_names_are_abbreviated_exactly():
    names = ["h.0.mlp.2", "h.1.mlp.2", "h.2.mlp.2", "h.9.mlp.2", "h.0.mlp.3", "ln2"]
    assert abbreviate(names) == "h.{0..2,9}.mlp.2, h.0.mlp.3, ln2"
