"""Check that libraries cross-compiled for macOS on Arm are what Fluxlet will try to load there.

Usage: python scripts/check_macos.py PREFIX, the folder into which CMake has installed them.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import lief

# These are the file names and the functions that ops/kernels/cpu/library.py looks for.
FILES = {f"fluxlet/ops/kernels/cpu/libfluxlet_{isa}.so" for isa in ("baseline", "neon")}
FUNCTIONS = {
    "bf16_pays",
    "bf16_runs",
    "calling_convention",
    "cpu_supports",
    "handler",
    "multiplies_correctly",
}
SYSTEM_LIBRARIES = {"/usr/lib/libSystem.B.dylib", "/usr/lib/libc++.1.dylib"}


def faults_of(file: Path) -> Iterator[str]:
    library = lief.MachO.parse(file).at(0)
    if library.header.cpu_type != lief.MachO.Header.CPU_TYPE.ARM64:
        yield f"is for {library.header.cpu_type.name}"
    if not library.has_code_signature:
        yield "has no signature, without which macOS on Arm loads nothing"
    exported = {symbol.name for symbol in library.exported_symbols}
    for name in sorted({f"_fluxlet_{function}" for function in FUNCTIONS} - exported):
        yield f"does not export {name}"
    # The loader merges C++ symbols by name, so one instruction set could get another's code.
    for name in sorted(name for name in exported if name.startswith("__Z") and "fluxlet" in name):
        yield f"exports {name}"
    # A library lists itself too.
    for name in sorted({each.name for each in library.libraries} - SYSTEM_LIBRARIES - {file.name}):
        yield f"needs {name}, which is no part of macOS"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    prefix = parser.parse_args().prefix
    lief.logging.disable()  # It warns of an unreadable value, yet reads all that we ask.
    found = {file.relative_to(prefix).as_posix() for file in prefix.rglob("*") if file.is_file()}
    if found != FILES:
        raise SystemExit(f"{prefix} should hold {sorted(FILES)}, but holds {sorted(found)}")
    if faults := [
        f"{name} {fault}" for name in sorted(FILES) for fault in faults_of(prefix / name)
    ]:
        raise SystemExit("\n".join(faults))
    print(f"Built for macOS on Arm, but not run: {', '.join(sorted(FILES))}")


if __name__ == "__main__":
    main()
