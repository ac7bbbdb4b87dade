"""`shardwright data`, and the same sources given to `compile`."""

import gzip
import itertools
import json

import pyarrow
import pyarrow.parquet
import pytest

from shardwright.backends.runtime.data.formats import open_tokens
from shardwright.backends.runtime.errors import UsageError
from shardwright.compiler import cli, text
from shardwright.compiler.tokenise import writer
from tests.data.support import TEMPLATE, load, save_tokenizer, take, write_records

TEXTS = [f"Früh {number}\n\u2028übt \u2603" * (number % 3 + 1) for number in range(20)]
LINES = "".join(json.dumps({"id": 1, "text": each}, ensure_ascii=False) + "\n" for each in TEXTS)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Ça va?"},
    {"role": "assistant", "content": "Oui"},
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = save_tokenizer(folder)
    tokenizer.folder = str(folder)
    return tokenizer


@pytest.fixture
def command(tmp_path, tokenizer):
    def run(*words):
        flags = ["--tokenizer", tokenizer.folder, "--out", str(tmp_path / "sortie é" / "v1.0")]
        return cli.main(["data", *flags, *map(str, words)])

    return run


@pytest.fixture
def written(tmp_path, tokenizer):
    """Each document's text, or with `counted`, the part of it that the loss counts."""

    def read(counted=False):
        file = open_tokens(tmp_path / "sortie é" / "v1.0.bin")
        bounds = file.index.bounds(0, file.index.documents)
        return [
            tokenizer.decode(file.tokens[a:b][file.mask.counts(a, b) if counted else ...].tolist())
            for a, b in itertools.pairwise(bounds)
        ]

    return read


def parquet(records):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink, row_group_size=7)
    return sink.getvalue().to_pybytes()


SAVED = {
    "a.jsonl": LINES.encode(),
    "mes données.JSONL": ("\n" + LINES.replace("\n", "\r\n \r\n").rstrip()).encode("utf-8-sig"),
    "joined.ndjson": LINES.replace("\n", "\n\ufeff").encode(),
    "powershell.json": LINES.encode("utf-16"),
    "no suffix": LINES.encode(),
    "c4.json.gz": gzip.compress(LINES.encode()),
    "a.parquet": parquet([{"id": 1, "text": each} for each in TEXTS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_records_give_the_same_documents_however_they_were_saved(
    tmp_path, monkeypatch, command, written, name
):
    monkeypatch.setattr(text, "BLOCK_BYTES", 50)
    (tmp_path / name).write_bytes(SAVED[name])
    assert command(tmp_path / name, "--workers", 2 if name == "a.jsonl" else 1) == 0
    assert written() == [f"<s>{each}<e>" for each in TEXTS]
    assert sorted(path.name for path in (tmp_path / "sortie é").iterdir()) == [
        "v1.0.bin",
        "v1.0.idx",
    ]


def test_a_text_file_is_one_document_of_any_length(tmp_path, monkeypatch, command, written):
    monkeypatch.setattr(writer, "LONGEST_SEQUENCE", 4)
    (tmp_path / "a.txt").write_text("one\n\ntwo three")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"four"))
    assert command(tmp_path / "*.txt*") == 0
    assert written() == ["one\n\ntwo three<e>", "four<e>"]


@pytest.mark.parametrize(
    ("record", "flags", "whole", "counted"),
    [
        ({"prompt": "É: ", "completion": "yes"}, [], "<s>É: yes<e>", " yes<e>"),
        (
            {"prompt": "Q", "completion": "A"},
            ["--chat-template"],
            "[user]Q<e>\n[assistant]A<e>\n",
            "A<e>",
        ),
        ({"messages": CHAT, "prompt": "Hi"}, [], None, "Hi<e>Oui<e>"),
        ({"turns": CHAT}, ["--field", "turns"], None, "Hi<e>Oui<e>"),
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, [], None, "Oui<e>"),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            [],
            "[user]Q<e>\n[assistant]A<e>\n",
            "A<e>",
        ),
    ],
)
def test_only_answers_count(tmp_path, command, written, record, flags, whole, counted):
    whole = whole or "".join(f"[{each['role']}]{each['content']}<e>\n" for each in CHAT)
    (tmp_path / "b.parquet").write_bytes(parquet([record]))
    assert (
        command(write_records(tmp_path / "a.jsonl", [record] * 2), tmp_path / "b.parquet", *flags)
        == 0
    )
    assert (written(), written(counted=True)) == ([whole] * 3, [counted] * 3)


def test_a_template_that_rewrites_earlier_turns(tmp_path, command, written):
    thinking = "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
    save_tokenizer(tmp_path / "t", TEMPLATE.replace("{{ m.content }}", thinking))
    source = write_records(tmp_path / "a.jsonl", [{"messages": CHAT}])
    assert command(source, "--tokenizer", tmp_path / "t") == 0
    assert written(counted=True) == ["Hi<e>(hm)Oui<e>"]


def test_compile_makes_what_the_command_makes(tmp_path, command, tokenizer):
    records = [{"prompt": each, "completion": each[:6]} for each in TEXTS]
    source = write_records(tmp_path / "a.jsonl", records)
    assert command(source, "--chat-template") == 0
    stored = load(tmp_path, path=str(tmp_path / "sortie é" / "v1.0"))
    direct = load(tmp_path, path=source, tokenizer=tokenizer.folder, chat_template=True)
    assert take(stored, "targets") == take(direct, "targets")
    assert stored.corpus.fingerprint() == direct.corpus.fingerprint()
    assert "(160 count in the loss)" in direct.description


def test_a_mask_belongs_to_its_tokens(tmp_path, command, written):
    mask = tmp_path / "sortie é" / "v1.0.mask"
    command(write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}]))
    old = mask.read_bytes()
    mask.write_bytes(old[:8] + b"\2" + old[9:])
    with pytest.raises(UsageError, match="has version 2"):
        written()
    command(write_records(tmp_path / "a.jsonl", [{"text": "cd"}]))
    assert not mask.exists()
    mask.write_bytes(old)
    with pytest.raises(UsageError, match="written for other tokens"):
        written()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON: Unterminated string"),
        (b"[1, 2]", "is a list, not a JSON object"),
        (b'{"body": "a"}', "it has `body`"),
        (b'{"text": null}', "`text` is null, not text"),
        (b'{"text": 7}', "`text` is a number, not text"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"prompt": "1+1", "completion": 2}', "`completion` is neither text nor messages"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no answer to train on"),
        (b'{"messages": [{"role": "user"}]}', "message 1 has no text"),
        (b'{"messages": [{"role": "asistant", "content": "a"}]}', "did you mean `assistant`?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_and_the_old_files_stay(
    tmp_path, monkeypatch, capsys, command, line, message
):
    monkeypatch.setattr(text, "BLOCK_BYTES", 200)
    (out := tmp_path / "sortie é").mkdir()
    (out / "v1.0.bin").write_text("old")
    (tmp_path / "a.jsonl").write_bytes(LINES.encode() + b"\r\n" + line + b"\n")
    assert command(tmp_path / "a.jsonl", "--workers", 2 if b"cut" in line else 1) == 2
    error = capsys.readouterr().err
    assert message in error and "a.jsonl:22" in error
    assert [path.read_text() for path in out.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], [], "may be cut short"),
        ("a.parquet", SAVED["a.parquet"][:-9], [], "cannot read the file as Parquet"),
        ("a.parquet", SAVED["a.parquet"], ["--field", "Text"], "did you mean `text`?"),
        ("a.parquet", parquet([{"text": "a"}, {"text": None}]), [], "a.parquet, row 2"),
        ("a.jsonl", LINES.encode(), ["--chat-template"], "`text` is plain text"),
        ("a.jsonl", b'{"text": " "}\n\n', [], "holds no text"),
        ("a.txt", b"text", ["--field", "text"], "no effect on plain text"),
        ("a.bin", b"text", [], "holds tokens already"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_source_is_refused(tmp_path, capsys, command, name, content, flags, message):
    (tmp_path / name).write_bytes(content)
    assert command(tmp_path / name, *flags) == 2
    assert message in capsys.readouterr().err
