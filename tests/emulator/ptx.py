"""Parses the PTX that Triton emits, which is one kernel."""

import re
from typing import NamedTuple

from tests.emulator.dtypes import DTYPES, width

_NOISE = re.compile(r"//.*|^\s*\.(loc|local|pragma)\s.*", re.M)
_BRACE_OR_LABEL = re.compile(r"([{}]|([$\w]+):(?!:))\s*")
_DECLARATION = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.S)
_INSTRUCTION = re.compile(r"(?:@(\S+) )?(\S+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


class Source(NamedTuple):
    name: str
    capability: int
    threads: int
    parameters: dict[str, str]  # their types
    register_widths: dict[str, int]  # "%r" stands for %r0, %r1 and so on
    labels: dict[str, int]  # into the lines
    lines: list[str]


class Instruction(NamedTuple):
    """`@%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1]` has the flags "global" and "v2", and two operands."""

    guard: str  # empty if there is none
    op: str
    flags: tuple[str, ...]
    types: tuple[str, ...]
    operands: list[str]


def parse(text: str) -> Source:
    text = _NOISE.sub("", text)
    name, head, body = re.findall(r"\.entry (\w+)\((.*?)\)[^{]*\{(.*?)\n\}", text, re.S)[0]
    capability = int(re.findall(r"\.target sm_(\d+)", text)[0])
    threads = int(re.findall(r"\.(?:req|max)ntid (\d+)", text)[0])
    parameters = {words[-1]: words[1].removeprefix(".") for words in map(str.split, head.split(","))}
    source = Source(name, capability, threads, parameters, {}, {}, [])
    for statement in map(str.strip, body.split(";")):
        while prefix := _BRACE_OR_LABEL.match(statement):
            if label := prefix[2]:
                source.labels[label] = len(source.lines)
            statement = statement[prefix.end() :]
        if declared := _DECLARATION.match(statement):
            for register in declared[2].split(","):
                source.register_widths[register.strip().partition("<")[0]] = width(declared[1])
        elif statement:
            source.lines.append(" ".join(statement.split()))
    return source


def parse_line(line: str) -> Instruction:
    guard, name, rest = _INSTRUCTION.findall(line)[0]
    op, *parts = name.split(".")
    flags = tuple(part for part in parts if part not in DTYPES)
    types = tuple(part for part in parts if part in DTYPES)
    return Instruction(guard, op, flags, types, [one.strip() for one in _OPERAND.findall(rest)])


def members(vector: str) -> list[str]:
    """Of `{%r1, %r2}`, of `%p1|%p2`, or of a lone operand."""
    return re.findall(r"[^{},|\s]+", vector)
