"""The package's exceptions. Imports nothing heavy, so that any module may use it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal


@dataclass(frozen=True)
class Diagnostic:
    """A message about a place in the user's source, printed as mlir-opt prints it."""

    severity: Literal["error", "warning", "remark", "note"]
    message: str
    file: str | None = None
    line: int = 0
    column: int = 0
    notes: tuple["Diagnostic", ...] = ()

    @property
    def headline(self) -> str:
        place = f"{self.file}:{self.line}:{self.column}: " if self.file is not None else ""
        return f"{place}{self.severity}: {self.message}"

    @classmethod
    def from_headline(cls, text: str) -> "Diagnostic":
        """The error whose `headline` a running program reported."""
        if place := re.fullmatch(r"(.*?):(\d+):(\d+): error: (.*)", text, re.DOTALL):
            return cls("error", place[4], place[1], int(place[2]), int(place[3]))
        return cls("error", text.removeprefix("error: "))

    def __str__(self) -> str:
        return "\n".join([self.headline, *map(str, self.notes)])


class NarrowError(Exception):
    """Base of every error that the package raises."""


class ArgumentError(NarrowError, ValueError):
    """A call or a command was given something that it cannot take."""


class SourceError(NarrowError):
    """A fault in the user's IR, found while parsing, lowering or running it."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def unknown_choice(kind: str, given: object, choices: Iterable[str]) -> ArgumentError:
    names = list(choices)
    close = get_close_matches(str(given), names, n=1)
    hint = f" (did you mean '{close[0]}'?)" if close else ""
    return ArgumentError(
        f"unknown {kind} {given!r}{hint}; the choices are: {', '.join(names) or 'none'}"
    )
