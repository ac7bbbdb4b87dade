"""Follows a script's assignments and branches, and collects the commands that it would run.

Where a condition cannot be known, every way is followed, and what they disagree on is unknown.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.compiler.importers.shell import syntax, tree
from shardwright.compiler.importers.shell.assignments import BUILT_INS, assign
from shardwright.compiler.importers.shell.conditions import Truth, either, holds, matches, negated
from shardwright.compiler.importers.shell.scanner import ShellError, check_depth
from shardwright.compiler.importers.shell.unknown import describe, is_unknown
from shardwright.compiler.importers.shell.variables import Variables, merged
from shardwright.compiler.importers.shell.words import Expander
from shardwright.compiler.importers.text import place_of, read_source
from shardwright.ir.diagnostics import Location, UserError

_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_COMMAND_COST = 50
_MOST_ROUNDS = 200
"""Of a `while` loop. What it changes after these is unknown."""


@dataclass(frozen=True)
class Invocation:
    words: tuple[str, ...]
    at: Location


@dataclass
class Reading:
    invocations: list[Invocation] = field(default_factory=list)
    assumed_unset: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """Files that the script sources, and that are not here."""


def read_script(
    text: str, path: Path, given: Mapping[str, str], arguments: Sequence[str]
) -> Reading:
    """`given` is the script's whole environment: this process's own plays no part."""
    variables: Variables = {
        "0": (str(path),),
        "BASH_SOURCE": (str(path),),
        "PWD": (str(Path.cwd()),),
    }
    variables |= {name: (value,) for name, value in given.items()} | {"@": tuple(arguments)}
    interpreter = _Interpreter(Expander(variables), path.parent)
    with suppress(_Jump):
        interpreter.script(text, path)
    interpreter.reading.assumed_unset = list(interpreter.words.assumed_unset)
    return interpreter.reading


class _Jump(Exception):
    """`break`, `continue`, `return` or `exit`."""


class _Interpreter:
    def __init__(self, words: Expander, folder: Path) -> None:
        self.words, self.folder, self.reading = words, folder, Reading()
        self.functions: dict[str, tree.Command] = {}
        self.source: tuple[str, Path] = ("", folder)
        self.position = self.depth = self.evals = self.doubts = 0
        self.locals: list[Variables] = [{}]
        """For each running function, the outer values of its local names."""

    def script(self, text: str, path: Path) -> None:
        outer, self.source = (self.source, self.position), (text, path)
        try:
            self.until_jump(syntax.parse(text), "return")
        except ShellError as error:
            at = place_of(text, path, self.position if error.position is None else error.position)
            raise UserError(f"cannot read the script: {error}", at=at) from None
        finally:
            self.source, self.position = outer

    def run(self, command: tree.Command) -> Truth:
        self.words.spend(_COMMAND_COST)
        if not self.evals:
            self.position = getattr(command, "position", self.position)
        with self.deeper():
            match command:
                case tree.Simple(words):
                    return self.simple(words)
                case tree.Block(commands, subshell=False):
                    return [True, *map(self.run, commands)][-1]
                case tree.Block(commands):
                    self.outcome(tree.Block(commands))
                case tree.Chain(links):
                    return self.chain(links)
                case tree.If(branches):
                    self.choose((self.run(condition), body) for condition, body in branches)
                case tree.Case(subject, branches):
                    text = self.words.text(subject)
                    self.choose(
                        (either(matches(self.words, text, p) for p in patterns), body)
                        for patterns, body in branches
                    )
                case tree.For():
                    self.iterate(command)
                case tree.While():
                    self.repeat(command)
                case tree.Function(name, body):
                    self.functions[name] = body
        return None

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self.depth += 1
        try:
            check_depth(self.depth)
            yield
        finally:
            self.depth -= 1

    def chain(self, links: Sequence[tuple[str, tree.Command]]) -> Truth:
        truth: Truth = True
        for operator, command in links:
            skipped_by = operator.startswith("||")
            if truth is None:
                self.choose(iter([(None, command)]))
            elif truth != skipped_by:
                truth = negated(self.run(command)) if "!" in operator else self.run(command)
        return truth

    def choose(self, branches: Iterator[tuple[Truth, tree.Command]]) -> None:
        cause, possible = f"line {self.place().line}", []
        for truth, body in branches:
            if truth is not False:
                possible.append(body)
            if truth:
                break
        else:
            possible.append(tree.Block())
        if len(possible) == 1:
            self.run(possible[0])
        elif outcomes := [found for found in map(self.outcome, possible) if found is not None]:
            self.words.variables = merged(outcomes, cause)

    def outcome(self, command: tree.Command) -> Variables | None:
        """The variables as the command would leave them, or None if it ends the script."""
        before = self.words.variables
        self.words.variables = dict(before)
        self.words.spend(len(before))
        self.doubts += 1
        try:
            self.run(command)
        except _Jump as jump:
            if jump.args == ("exit",):
                return None
        finally:
            self.doubts -= 1
            after, self.words.variables = self.words.variables, before
        return after

    def iterate(self, loop: tree.For) -> None:
        for item in [text for word in loop.items for text in self.words.fields(word)]:
            self.words.variables[loop.name] = (item,)
            if is_unknown(item):  # It may stand for any number of items.
                self.choose(iter([(None, loop.body)]))
            elif self.until_jump(loop.body, "break", "continue") == "break":
                return

    def repeat(self, loop: tree.While) -> None:
        for _ in range(_MOST_ROUNDS):
            if (truth := self.run(loop.condition)) is None:
                break
            if not truth or self.until_jump(loop.body, "break", "continue") == "break":
                return
            self.run(loop.step)
        self.choose(iter([(None, tree.Block((loop.body, loop.step)))]))

    def until_jump(self, command: tree.Command, *jumps: str) -> str | None:
        try:
            self.run(command)
        except _Jump as jump:
            if jump.args[0] not in jumps:
                raise
            return str(jump.args[0])
        return None

    def simple(self, words: Sequence[tree.Word]) -> Truth:
        name, *rest = [word.text for word in words] or [":"]
        if name in _DECLARATIONS or all(syntax.ASSIGNMENT.match(word.text) for word in words):
            for word in words:
                if name == "local" and (local := re.match(r"\w+", word.text)):
                    self.locals[-1].setdefault(local[0], self.words.variables.get(local[0], ()))
                assign(self.words, word)
            return True
        if name in ("[", "[[", "test"):
            return holds(self.words, rest if name == "test" else rest[:-1])
        fields = [field for word in words for field in self.words.fields(word.text)]
        match fields:
            case [":" | "true" | "false" as constant, *_]:
                return constant != "false"
            case [command, *arguments] if command in BUILT_INS:
                return BUILT_INS[command](self.words, arguments)
            case ["exit", *status] if status not in ([], ["0"]) and not self.doubts:
                pass  # It complains of missing arguments, which are then reported as unknown.
            case ["break" | "continue" | "return" | "exit" as jump, *_]:
                raise _Jump(jump)
            case ["eval", *code]:
                self.evaluate(" ".join(code))
            case ["source" | ".", file, *_]:
                self.include(file)
            case [function, *arguments] if function in self.functions:
                self.call(self.functions[function], arguments)
            case [program, *_] if program not in ("echo", "printf"):
                self.invoke(fields)
        return None

    def invoke(self, fields: Sequence[str]) -> None:
        for index, word in enumerate(fields[:-2]):
            if re.fullmatch(r"(.*/)?(ba|z)?sh", word) and re.fullmatch(r"-\w*c", fields[index + 1]):
                before = dict(self.words.variables)
                with suppress(_Jump):
                    self.evaluate(fields[index + 2])
                self.words.variables = before
                return
        self.reading.invocations.append(Invocation(tuple(fields), self.place()))

    def evaluate(self, code: str) -> None:
        self.evals += 1
        try:
            self.run(syntax.parse(code))
        except ShellError as error:
            raise ShellError(f"in the command that this line builds, {error}") from None
        finally:
            self.evals -= 1

    def include(self, name: str) -> None:
        paths = [] if is_unknown(name) else [Path.cwd() / name, self.folder / name]
        path = next((path for path in paths if os.path.isfile(path)), None)
        if path is None:
            self.reading.unread.append(describe(name))
            return
        text = read_source(path)
        self.words.spend(len(text))
        self.script(text, path)

    def call(self, body: tree.Command, arguments: Sequence[str]) -> None:
        self.locals.append({"@": self.words.variables["@"]})
        self.words.variables["@"] = tuple(arguments)
        try:
            self.until_jump(body, "return")
        finally:
            self.words.variables |= self.locals.pop()

    def place(self) -> Location:
        self.words.spend(self.position // 100)
        return place_of(*self.source, self.position)
