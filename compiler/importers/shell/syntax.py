"""Parses the part of Bash that launch scripts use."""

import re

from shardwright.compiler.importers.shell.cursor import Cursor
from shardwright.compiler.importers.shell.scanner import (
    ShellError,
    check_depth,
    end_of_brackets,
)
from shardwright.compiler.importers.shell.tree import (
    Block,
    Case,
    Chain,
    Command,
    For,
    Function,
    If,
    Simple,
    While,
    Word,
)

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]]*)\])?(\+?)=(.*)", re.DOTALL | re.ASCII)

_FUNCTION = re.compile(r"function[ \t]+([\w:.-]+)(?:[ \t]*\(\))?|([\w:.-]+)[ \t]*\([ \t]*\)")
_SEPARATOR = re.compile(r";(?![;&])|&(?![&>])")
_CLOSING = re.compile(r"(?:then|elif|else|fi|do|done|esac|\})(?![^\s;&|()<>])|;;&?|;&|\)")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>|]")


def parse(text: str) -> Block:
    parser = _Parser(text)
    block = parser.block()
    if parser.position < len(text):
        raise parser.unexpected()
    return block


def _calculation(expression: str, position: int) -> Simple:
    return Simple((Word("let"), Word(f'"{expression}"')), position)


class _Parser(Cursor):
    def block(self, closer: str | None = None, *, subshell: bool = False) -> Block:
        commands = []
        while self.lines() < len(self.text) and not _CLOSING.match(self.text, self.position):
            commands.append(self.chain())
            self.match(_SEPARATOR)
        if closer:
            self.expect(closer)
        return Block(tuple(commands), subshell)

    def chain(self) -> Command:
        start, links, operator = self.position, [], ""
        while True:
            links.append((operator + "!" * self.take("!"), self.pipeline()))
            if not (operator := next((o for o in ("&&", "||") if self.take(o)), "")):
                return (
                    links[0][1]
                    if len(links) == 1 and not links[0][0]
                    else Chain(tuple(links), start)
                )
            self.lines()

    def pipeline(self) -> Command:
        commands = [self.command()]
        while self.match(re.compile(r"\|(?!\|)&?")):
            self.lines()
            commands.append(self.command())
        return commands[0] if len(commands) == 1 else Block(tuple(commands), subshell=True)

    def command(self) -> Command:
        self.depth += 1
        check_depth(self.depth, self.position)
        command = self.compound(self.blanks()) or self.simple()
        while self.redirection():
            pass
        self.depth -= 1
        return command

    def compound(self, start: int) -> Command | None:
        if self.text.startswith("((", start):
            self.position = end_of_brackets(self.text, start)
            return _calculation(self.text[start + 2 : self.position - 2], start)
        if self.take("("):
            return self.block(")", subshell=True)
        if self.take("{"):
            return self.block("}")
        if self.take("[["):
            words = ["[["]
            while words[-1] != "]]":
                self.lines()
                words.append(self.match(_TEST_OPERATOR) or self.word())
            return Simple(tuple(map(Word, words)), start)
        if self.take("if"):
            branches = [(self.block("then"), self.block())]
            while self.take("elif"):
                branches.append((self.block("then"), self.block()))
            if self.take("else"):
                branches.append((Block(), self.block()))
            self.expect("fi")
            return If(tuple(branches), start)
        if self.take("case"):
            return self.case(start)
        if self.take("while"):
            return While(self.block("do"), self.block("done"), start)
        if self.take("until"):
            return While(Chain((("!", self.block("do")),), start), self.block("done"), start)
        if self.take("for"):
            return self.loop(start)
        if function := _FUNCTION.match(self.text, start):
            self.position = function.end()
            self.lines()
            return Function(function[1] or function[2], self.command())
        return None

    def case(self, start: int) -> Case:
        subject, branches = self.word(), []
        self.expect("in")
        while self.lines() and not self.take("esac"):
            self.take("(")
            patterns = [self.word()]
            while self.take("|"):
                patterns.append(self.word())
            self.expect(")")
            branches.append((tuple(patterns), self.block()))
            if self.match(re.compile(";;&|;&")):
                raise ShellError("a `case` that falls through is not supported", self.position - 1)
            self.take(";;")
        return Case(subject, tuple(branches), start)

    def loop(self, start: int) -> Command:
        if self.text.startswith("((", opening := self.blanks()):
            self.position = end_of_brackets(self.text, opening)
            parts = [*self.text[opening + 2 : self.position - 2].split(";"), "", ""]
            first, condition, step = (_calculation(part, start) for part in parts[:3])
            return Block((first, While(condition, self.body(), start, step)))
        name, items = self.word(), ['"$@"']
        if self.take("in"):
            items = []
            while self.has_word():
                items.append(self.word())
        return For(name, tuple(items), self.body(), start)

    def body(self) -> Block:
        self.take(";")
        self.expect("do")
        return self.block("done")

    def simple(self) -> Simple:
        start, words = self.position, []
        while True:
            if self.redirection():
                continue
            if not self.has_word():
                break
            text, items = self.word(), None
            if (
                text.endswith("=")
                and ASSIGNMENT.match(text)
                and self.text.startswith("(", self.position)
            ):
                self.position, items = self.position + 1, []
                while self.lines() and not self.take(")"):
                    items.append(self.word())
            words.append(Word(text, None if items is None else tuple(items)))
        if self.position == start:
            raise self.unexpected()
        return Simple(tuple(words), start)
