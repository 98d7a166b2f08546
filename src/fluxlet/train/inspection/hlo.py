"""Reading XLA's text of a compiled program, and finding where each instruction came from."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_MODULE = re.compile(r"HloModule ([^\s,]+)")
_HEADER = re.compile(r"(ENTRY )?%(\S+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z\-]*)\((.*?)\)(, .*)?$")
_SOURCE = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')
_REFERENCE = re.compile(r"%([\w.\-]+)")
_COMBINER = re.compile(r"(?:to_apply|select|scatter)=%([\w.\-]+)")
_COLLECTIVES = ("all-", "collective-", "reduce-scatter")


class Instruction(NamedTuple):
    """One line of a computation."""

    name: str
    type: str
    opcode: str
    operands: list[str]
    attributes: str
    source: str
    """JAX's name for the operation, with its scopes; empty if XLA made it up."""
    callees: list[str]
    """The computations that it calls."""


Computation = dict[str, Instruction]


def computations(text: str) -> dict[str, Computation]:
    """Those of `compiled.as_text()` by name, callees first. The program's own is `"ENTRY"`."""
    found: dict[str, Computation] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            members = found["ENTRY" if header[1] else header[2]] = {}
        elif parts := _INSTRUCTION.match(line):
            name, kind, opcode, inside, attributes = parts.groups("")
            operands = _REFERENCE.findall(inside)
            source = named[1] if (named := _SOURCE.search(attributes)) else ""
            mentioned = _REFERENCE.findall(attributes.partition(", metadata=")[0])
            callees = [callee for callee in mentioned if callee in found]
            members[name] = Instruction(name, kind, opcode, operands, attributes, source, callees)
    return found


class Hlo:
    """The instructions of a program, by name."""

    def __init__(self, text: str) -> None:
        self.module = found[1] if (found := _MODULE.match(text)) else ""
        self._computations = computations(text)
        self._instructions: dict[str, Instruction] = {}
        self._first_users: dict[str, str] = {}
        for members in self._computations.values():
            for instruction in members.values():
                self._add(instruction)

    def source(self, name: str) -> str:
        """JAX's name for the instruction. A copy or the like takes that of the work it serves."""
        while name in self._instructions:
            for part in (name, *self._parts(name)):
                if source := self.own_source(part):
                    return source
            name = self._first_users.get(name, "")
        return ""

    def own_source(self, name: str) -> str:
        """Empty for a parameter, which bears an argument's name, or a constant, which is shared."""
        instruction = self._instructions[name]
        return "" if instruction.opcode in ("parameter", "constant") else instruction.source

    def instructions(self) -> Collection[str]:
        return self._instructions.keys()

    def encloses(self, name: str, others: Collection[str]) -> bool:
        """Whether the instruction runs any of `others`, as a loop does its body."""
        return any(part in others for part in self._parts(name))

    def communicates(self, name: str) -> bool:
        parts = (self._instructions[part] for part in (name, *self._parts(name)))
        return any(part.opcode.startswith(_COLLECTIVES) for part in parts)

    def _parts(self, name: str) -> Iterator[str]:
        for callee in self._instructions[name].callees:
            for part in reversed(self._computations[callee]):
                yield part
                yield from self._parts(part)

    def _add(self, instruction: Instruction) -> None:
        self._instructions[instruction.name] = instruction
        for operand in instruction.operands:
            self._first_users.setdefault(operand, instruction.name)
        if instruction.opcode == "call":
            return
        # Inside the function that a reduction or the like applies, names lack the outer scopes.
        for combiner in _COMBINER.findall(instruction.attributes):
            for part in self._computations.get(combiner, ()):
                self._instructions[part] = self._instructions[part]._replace(source="")
