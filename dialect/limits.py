"""Limits on MLIR text, checked before MLIR's parser, which recurses without any, sees it."""

import re

import numpy as np

from narrowfloat.dialect.errors import Diagnostic, SourceError

MAX_BYTES = 1 << 30
MAX_NESTING = 256
"""Of brackets of all kinds, and of aliases once they are expanded."""
MAX_AFFINE_OPERATORS = 1000
MAX_ALIAS_EXPANSION = 1_000_000
"""How many attributes or types one alias may stand for."""

_NOT_SYNTAX = re.compile(rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?|//[^\n\r]*+')
_OPENING, _CLOSING = b"([{<", b")]}>"
_ALIAS_DEFINITION = re.compile(rb"([#!][\w$.-]++)\s*+=\s*+")
_ALIAS_TOKEN = re.compile(rb"[#!][\w$.-]++|[][(){}<>\n]")


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        message = f"the input is larger than the limit of {MAX_BYTES >> 30} GiB"
        raise SourceError(Diagnostic("error", message, name))


def skeleton_of(text: bytes) -> bytes:
    """`text`, line for line, less its strings, comments and each `<` or `>` that is no bracket."""
    skeleton = _NOT_SYNTAX.sub(b" ", text)
    return skeleton.replace(b"->", b":").replace(b">=", b":").replace(b"<=", b":")


def check_nesting(skeleton: bytes, name: str) -> None:
    for find in (_deep_bracket, _long_expression, _large_alias):
        if found := find(skeleton):
            line, message = found
            raise SourceError(Diagnostic("error", message, name, line, 1))


def open_brackets(skeleton: bytes) -> int:
    """How many brackets are left open at the end."""
    return sum(map(skeleton.count, _OPENING)) - sum(map(skeleton.count, _CLOSING))


def _keeping(text: bytes, kept: bytes, table: bytes | None = None) -> bytes:
    return text.translate(table, bytes(set(range(256)) - set(kept)))


def _deep_bracket(skeleton: bytes) -> tuple[int, str] | None:
    marks = _keeping(skeleton, _OPENING + _CLOSING + b"\n")
    codes = np.frombuffer(marks, np.uint8)
    depth = np.zeros(len(codes), np.int32)
    for opening, closing in zip(_OPENING, _CLOSING):
        level = np.cumsum((codes == opening).astype(np.int8) - (codes == closing), dtype=np.int32)
        # A stray closing bracket must not hide the depth that follows it.
        depth += level - np.minimum(np.minimum.accumulate(level), 0)
    if depth.max(initial=0) <= MAX_NESTING:
        return None
    line = marks.count(b"\n", 0, int(np.argmax(depth > MAX_NESTING))) + 1
    return line, f"the nesting is too deep: the limit is {MAX_NESTING} levels of brackets"


def _long_expression(skeleton: bytes) -> tuple[int, str] | None:
    """Each operator of an affine expression is one more level of its tree."""
    operators = skeleton.replace(b"div", b"+").replace(b"mod", b"+")
    table = bytes.maketrans(b"-*[]{}<>:=", b"++,,,,,,,,")
    marks = _keeping(operators, b"+-*,[]{}<>:=\n", table)
    if b"+" * (MAX_AFFINE_OPERATORS + 1) not in marks.replace(b"\n", b""):
        return None
    start = marks.index(max(marks.split(b","), key=lambda stretch: stretch.count(b"+")))
    line = marks.count(b"\n", 0, marks.index(b"+", start)) + 1
    return line, f"the expression is too long: the limit is {MAX_AFFINE_OPERATORS} operators"


def _large_alias(skeleton: bytes) -> tuple[int, str] | None:
    expansions: dict[bytes, tuple[int, int]] = {}
    definitions = list(_ALIAS_DEFINITION.finditer(skeleton))
    ends = [definition.start() for definition in definitions[1:]] + [len(skeleton)]
    for definition, end in zip(definitions, ends):
        level, depth, size = 0, 0, 1
        for match in _ALIAS_TOKEN.finditer(skeleton, definition.end(), end):
            token = match[0]
            if token == b"\n" and level <= 0:
                break
            level += (token in _OPENING) - (token in _CLOSING)
            inner_depth, inner_size = expansions.get(token, (0, 0))
            depth, size = max(depth, level + inner_depth), size + inner_size
        expansions[definition[1]] = depth, size
        if depth > MAX_NESTING or size > MAX_ALIAS_EXPANSION:
            return skeleton.count(b"\n", 0, definition.start()) + 1, (
                f"alias {definition[1].decode()} expands too far: the limit is {MAX_NESTING} "
                f"levels of nesting and {MAX_ALIAS_EXPANSION:,} parts"
            )
    return None
