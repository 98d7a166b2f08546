"""The kernels that a compiled GPU program launches, and the bytes that each reads and writes.

A kernel's traffic is the size of its operands and results. One that reads a fixed part of an array
therefore counts too much. Only a part that is chosen as the program runs, as by a loop's counter,
counts by its own size.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from fluxlet.train.inspection.hlo import Computation, Instruction, computations

_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "async-done", "copy-done"),
}
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Kernel(NamedTuple):
    """`source` is the layer's path and JAX's operation; `runs` is above 1 inside a loop."""

    kind: str
    result: str
    source: str
    bytes: int
    runs: int


def kernels(text: str) -> list[Kernel]:
    """Those of `compiled.as_text()`. A loop of unknown length runs once, and every branch runs."""
    program = computations(text)
    return list(_launched(program, program["ENTRY"], 1))


def _launched(program: dict[str, Computation], within: Computation, runs: int) -> Iterator[Kernel]:
    for each in within.values():
        if each.opcode in ("while", "conditional", "call", "async-start"):
            trips = int(_attribute(each, r'"known_trip_count":\{"n":"(\d+)"') or 1)
            for name in each.callees:
                yield from _launched(program, program[name], runs * trips)
        elif each.opcode not in _NO_KERNEL:
            fused = program[each.callees[0]] if each.opcode == "fusion" else {}
            kind = _attribute(each, r'custom_call_target="(.*?)"') or re.sub(
                r"\.\d+$", "", each.name
            )
            yield Kernel(kind, _shown(each.type), each.source, _traffic(each, within, fused), runs)


def _attribute(instruction: Instruction, pattern: str) -> str:
    return found[1] if (found := re.search(pattern, instruction.attributes)) else ""


def _traffic(kernel: Instruction, within: Computation, fused: Computation) -> int:
    written = _bytes(kernel.type)
    if kernel.opcode == "custom-call":  # A library's last result is scratch memory.
        written -= _bytes(re.sub(r".*, ([us]8\[\d+\])\S*\)$|.*", r"\1", kernel.type))
    if not fused:
        parts = {kernel.name: kernel} | {name: within[name] for name in kernel.operands}
        return written + sum(_read(within[name], parts, kernel) for name in kernel.operands)
    parameters = (each for each in fused.values() if each.opcode == "parameter")
    return written + sum(_read(parameter, fused, None) for parameter in parameters)


def _read(array: Instruction, among: Computation, only: Instruction | None) -> int:
    """An update in place takes back the size of its result, of which it writes only a part."""
    users = [only] if only else [e for e in among.values() if array.name in e.operands]
    total = 0
    for user in users:
        if user.opcode == "bitcast":
            total += _read(user, among, None)
        elif user.opcode == "dynamic-slice" and user.operands[0] == array.name:
            total += _bytes(user.type)
        elif user.opcode == "dynamic-update-slice" and user.operands[0] == array.name:
            total += _bytes(among[user.operands[1]].type) - _bytes(user.type)
        else:
            return _bytes(array.type)
    return min(total, _bytes(array.type))


def _bytes(kind: str) -> int:
    arrays = _ARRAY.findall(kind)
    sizes = (math.prod(map(int, filter(None, shape.split(",")))) for _, shape in arrays)
    return sum(size * int(bits or 8) // 8 for size, (bits, _) in zip(sizes, arrays, strict=True))


def _shown(kind: str) -> str:
    return " ".join(array[0] for array in _ARRAY.finditer(kind))
