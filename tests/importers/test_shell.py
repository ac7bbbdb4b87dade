import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from shardwright.compiler.importers import report
from shardwright.compiler.importers.megatron import translate_script
from shardwright.compiler.importers.shell import read_script
from shardwright.compiler.importers.shell.unknown import describe, is_unknown
from shardwright.ir.diagnostics import UserError
from tests.importers.test_megatron import SCRIPT

KNOWN = [
    'A="a  b"; show $A "$A" \'$A\' \\$A x$A"y" ""',
    'A=(1 "2 3" # it\'s\n 4); A+=(5); A[0]=x; show "${A[@]}" ${A[*]} ${A[1]} ${#A[@]} ${A[-1]} $A',
    'E=(); B=; show "${E[@]}" ${B:-"p q"} "${B-no}" ${B:+no} ${C:=z} $C ${D:-${C}y}',
    "N=7; M=N+1; show $((M*2)) $(( -7/2 )) $((-7%2)) $((2**10)) $((010)) $[N<<1] $((N>3?1:2))",
    "P=/a/b.c.d; show ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P/./_} ${P//./_} ${P^^} ${#P}",
    "show $(echo a b) `expr 3 \\* 4` $(dirname /a/b) $(basename /a/b) $(seq 2 3) {1..2}",
    'if [ 1 -gt 2 ]; then A=1; elif [[ ab == a* && -z "$U" ]]; then A=2; else A=3; fi; show $A',
    "false && A=1 || A=2; ! true || B=3; (A=9); case x.y in a) C=1;; *.y) C=2;; esac;show $A $B $C",
    "for i in a b c; do [ $i = b ] && continue; L+=$i; done; show $L",
    "for ((i=0;i<3;i++)); do L+=$i; done; show $L",
    "f() { local A=$2; shift; B=$1$A; return; B=no; }; A=1; f x y; let A+=2; ((A++)); show $A $B",
    "set -- -n 3; while [ $# -gt 0 ]; do case $1 in -n) N=$2; shift;; esac; shift; done; show $N",
    "cat > /dev/null <<'X'\nshow 'no\nX\nC=\"show 'a b' \\\n c\"; eval $C 2>&1",
]


def shown_by(script):
    invocations = read_script(script, Path("run.sh"), {}, []).invocations
    (words,) = [each.words[1:] for each in invocations if each.words[0] == "show"]
    return list(words)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("script", KNOWN)
def test_expansion_is_bashs(script):
    show = "show() { printf '%s\\n' \"$@\"; }\n"
    command = [shutil.which("bash"), "-c", show + script]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert shown_by(script) == printed.splitlines()


@pytest.mark.parametrize(
    ("script", "description"),
    [
        ("show $HOME/x", "$HOME/x"),
        ("N=$(nproc); show $((N / 2))", "$((N / 2))"),
        ("P=<Specify path>\nshow $P", "<Specify path>"),
        ("A=1\nif [ -f x ]; then A=2; fi; show $A", "$A (line 2 gives it 2 or 1)"),
        ("show $((1 / 0))", "$((1 / 0))"),
    ],
)
def test_what_only_running_would_tell_is_named(script, description):
    (word,) = shown_by(script)
    assert is_unknown(word)
    assert describe(word) == description


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("A=1\nB='x", "never closed\n --> run.sh:2:3"),
        ("if true; then A=1", "`fi` is missing"),
        ("A=" + "${A:-" * 500 + "}" * 500, "nested more than"),
        ("f() { f; }; f", "nested more than"),
        ("A=xx\n" + "A=$A$A\n" * 60, "expands to more than"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(script, message):
    with pytest.raises(UserError) as refusal:
        shown_by(script)
    assert message in str(refusal.value)


def test_a_damaged_script_is_imported_or_refused():
    generator = random.Random(0)
    scripts = [re.findall(r"\w+|\W", script) for script in (SCRIPT, "\n".join([*KNOWN, SCRIPT]))]
    imported = 0
    for _ in range(80):
        tokens = list(generator.choice(scripts))
        for _ in range(generator.randint(1, 3)):
            place = generator.randrange(len(tokens))
            tokens[place : place + generator.randint(0, 2)] = generator.sample(scripts[1], k=1)
        try:
            translation = translate_script("".join(tokens), Path("run.sh"), {}, [])
        except UserError:
            continue
        assert "model" in yaml.safe_load(report.to_yaml(translation, "run.sh"))
        imported += 1
    assert 10 < imported < 75
