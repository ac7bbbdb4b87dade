"""Reads the Python stack for the module, the line and the variable behind each operator."""

import linecache
import os
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import FrameType

import numpy
import torch
from torch import nn

from shardwright import backends, compiler, ir, passes
from shardwright.compiler.trace.private import MODULE_CALL
from shardwright.ir.diagnostics import Location
from shardwright.ir.graph import Origin

_LIBRARIES = tuple(
    package.__path__[0] + os.sep for package in (torch, numpy, backends, compiler, ir, passes)
)
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ", "<string>")


@cache
def is_user_file(file: str) -> bool:
    if file.startswith(_STANDARD_LIBRARY) and "-packages" not in file:
        return False
    return not file.startswith(_LIBRARIES)


def location(file: str, line: int) -> Location:
    return Location(file, line, linecache.getline(file, line).rstrip())


@dataclass(frozen=True, eq=False)
class Scope:
    """What is known at one stack frame. A frame that we hold keeps its locals after it returns."""

    modules: tuple[tuple[nn.Module, str], ...] = ()
    """The running modules and their paths, innermost first."""
    frames: tuple[FrameType, ...] = ()
    """The user's frames, innermost first."""

    @property
    def path(self) -> str:
        return self.modules[0][1] if self.modules else ""

    @property
    def origin(self) -> Origin:
        if not self.frames:
            return Origin(self.path)
        return _origin(self.path, self.frames[0].f_code.co_filename, self.frames[0].f_lineno)

    @property
    def location(self) -> Location | None:
        if not self.frames:
            return None
        return location(self.frames[0].f_code.co_filename, self.frames[0].f_lineno)

    def variable_holding(self, tensor: torch.Tensor, now: "Scope") -> str:
        """The name of a tensor made in this scope: there, or in a frame it was returned to."""
        for frame in self.frames:
            for name, held in frame.f_locals.items():
                if held is tensor and name.isidentifier() and name != "_":
                    return name
            if frame in now.frames:
                break
        return ""


def _origin(path: str, file: str, line: int) -> Origin:
    return Origin(path, os.path.basename(file), line, linecache.getline(file, line).strip())


class Stack:
    """The part of the Python stack above the frame `bottom`."""

    def __init__(self, root: nn.Module, bottom: FrameType) -> None:
        self._scopes = {bottom: Scope()}
        self._paths: dict[int, list[str]] = defaultdict(list)
        self._calls: Counter[tuple[str, int]] = Counter()
        for path, module in root.named_modules(remove_duplicate=False):
            self._paths[id(module)].append(path)

    def scope(self) -> Scope:
        """The scope of the code that is running."""
        unseen = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame not in self._scopes:
            if frame.f_code is MODULE_CALL or is_user_file(frame.f_code.co_filename):
                unseen.append(frame)
            frame = frame.f_back
        scope = self._scopes[frame] if frame else Scope()
        for frame in reversed(unseen):
            scope = self._enter(scope, frame)
        return scope

    def blame(self, error: BaseException) -> tuple[str, Location | None]:
        """The innermost module and user's line that an exception passed through."""
        scope, place = Scope(), None
        for frame, line in traceback.walk_tb(error.__traceback__):
            scope = self._scopes.get(frame) or self._enter(scope, frame)
            if is_user_file(frame.f_code.co_filename):
                place = location(frame.f_code.co_filename, line)
        return scope.path, place

    def _enter(self, caller: Scope, frame: FrameType) -> Scope:
        modules, frames = caller.modules, caller.frames
        if frame.f_code is MODULE_CALL or frame.f_code.co_name == "forward":
            module = frame.f_locals.get("self")
            if id(module) in self._paths and not (modules and modules[0][0] is module):
                assert isinstance(module, nn.Module)
                modules = ((module, self._path_of(module, caller)), *modules)
        if is_user_file(frame.f_code.co_filename):
            frames = (frame, *frames)
        scope = self._scopes[frame] = Scope(modules, frames)
        return scope

    def _path_of(self, module: nn.Module, caller: Scope) -> str:
        """A shared module has several paths: take the one nearest to its caller.

        If the caller holds it several times, as in a list of tied layers, take them in turn.
        """
        paths = self._paths[id(module)]
        if len(paths) == 1:
            return paths[0]
        inside = next(filter(None, _grouped_by_ancestor(paths, caller)), paths)
        depth = min(path.count(".") for path in inside)
        nearest = [path for path in inside if path.count(".") == depth]
        turn = self._calls[caller.path, id(module)]
        self._calls[caller.path, id(module)] += 1
        return nearest[turn % len(nearest)]


def _grouped_by_ancestor(paths: list[str], caller: Scope) -> Iterator[list[str]]:
    for _, ancestor in caller.modules:
        yield [path for path in paths if path.startswith(f"{ancestor}.")]
