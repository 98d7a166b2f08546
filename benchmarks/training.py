"""Times one training step (forward, backward, Adam) in Fluxlet, PyTorch and Flax."""

import argparse
import importlib.util
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    OTHER,
    OURS,
    OURS_IN_FLOAT32,
    Contender,
    compare,
    first_step_seconds,
    lead,
    peers,
    print_machine,
    write_results,
)
from benchmarks.models import ROWS

PEERS = ("torch", "torch-channels-last", "torch-pointwise", "flax")
HEADING = f"{'row':12} {'contender':20} {'step ms':>9} {'first step s':>12} {'peak MiB':>9}"


def contenders(row: str, options: argparse.Namespace, cache: str) -> dict[str, Contender]:
    def contender(framework: str, environment: dict[str, str], **arguments: Any) -> Contender:
        mixed = {"precision": options.precision} if options.precision else {}
        arguments = {"row": row, "device": options.device, **mixed, **arguments}
        return Contender(f"benchmarks.models.in_{framework}:training", arguments, environment)

    # On a GPU the processes share its memory, so JAX must not claim most of it at the start.
    on_gpu = options.device == "gpu"
    jax = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if on_gpu else {"JAX_PLATFORMS": "cpu"}
    images = ROWS[row].has_images
    chosen = {OURS: contender("fluxlet", {**jax, "JAX_COMPILATION_CACHE_DIR": cache})}
    if options.precision:
        chosen[OURS_IN_FLOAT32] = contender("fluxlet", jax, precision=None)
    if options.against:
        # A cache of its own, since reading our programs would spare it the compiler's memory.
        other = {"PYTHONPATH": str(options.against), "JAX_COMPILATION_CACHE_DIR": f"{cache}/other"}
        chosen[OTHER] = contender("other_fluxlet", jax | other)
    # Only images have a memory format.
    if "torch" in options.peers or ("torch-channels-last" in options.peers and not images):
        chosen["torch"] = contender("torch", {})
    if "torch-channels-last" in options.peers and images:
        chosen["torch-channels-last"] = contender("torch", {}, channels_last=True)
    # Under autocast `Linear` runs on oneDNN anyway, and in image models it takes little time.
    if "torch-pointwise" in options.peers and not (images or on_gpu or options.precision):
        chosen["torch-pointwise"] = contender("torch", {}, pointwise=True)
    # Under torch.compile, SparseAdam raises an IndexError.
    if options.compile and not ROWS[row].sparse:
        fresh = {"TORCHINDUCTOR_CACHE_DIR": str(Path(cache, "torch"))}
        chosen["torch-compile"] = contender("torch", fresh, channels_last=images, compiled=True)
    if "flax" in options.peers and not ROWS[row].sparse:  # Optax has no SparseAdam.
        chosen["flax"] = contender("flax", jax)
    return chosen


def measure(row: str, options: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        chosen = contenders(row, options, cache)
        results = compare(chosen, rounds=options.rounds, seconds=options.seconds)
        if options.cached_start:
            results[OURS]["cached_first_step_s"] = first_step_seconds(OURS, chosen[OURS])
    peer, ratio = lead(results) if peers(results) else (None, None)
    target = ROWS[row].bf16_target if options.precision else ROWS[row].target
    return {"fastest_peer": peer, "ratio": ratio, "target": target, "results": results}


def report(row: str, measured: dict[str, Any]) -> str:
    lines = [
        f"{row:12} {name:20} {r['step_ms']:9.3f} {r['first_step_s']:12.2f} {r['peak_mib']:9.0f}"
        for name, r in measured["results"].items()
    ]
    ours = measured["results"][OURS]
    remarks = [f"{ours['parameters']:,} parameters"]
    if measured["ratio"]:
        target = " (target {target}x)" if measured["target"] else ""
        remarks.insert(0, ("{ratio:.2f}x {fastest_peer}" + target).format(**measured))
    if wide := measured["results"].get(OURS_IN_FLOAT32):
        remarks.append(f"{wide['step_ms'] / ours['step_ms']:.2f}x {OURS_IN_FLOAT32}")
    if other := measured["results"].get(OTHER):
        time, peak = (ours[figure] / other[figure] - 1 for figure in ("step_ms", "peak_mib"))
        remarks.append(f"time {time:+.1%} and peak {peak:+.1%} against the {OTHER}")
    if "cached_first_step_s" in ours:
        remarks.append(f"first step {ours['cached_first_step_s']:.2f} s with a warm cache")
    return "\n".join([*lines, f"{'':12} {'; '.join(remarks)}"])


def folder_with_fluxlet(path: str) -> Path:
    if not Path(path, "fluxlet", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{path} holds no package 'fluxlet'; try a checkout's src")
    return Path(path).resolve()


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        help="by default all that are installed; with no name, none",
    )
    add(
        "--against",
        type=folder_with_fluxlet,
        metavar="PATH",
        help="add the Fluxlet in this folder, such as a built checkout's src",
    )
    add("--compile", action="store_true", help="add torch.compile, at about 30 s a row")
    add("--device", choices=("cpu", "gpu"), default="cpu")
    add(
        "--precision",
        choices=["bf16"],
        help="mixed precision, beside PyTorch under autocast and our own float32",
    )
    add("--rounds", type=int, default=5, help="turns that each contender takes")
    add("--seconds", type=float, default=0.5, help="length of a turn")
    add(
        "--cached-start",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time our first step again in a second process, with JAX's compilation cache",
    )
    add("--json", type=Path, help="write the results to this file")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    installed = [peer for peer in PEERS if importlib.util.find_spec(peer.split("-")[0])]
    if options.precision:
        installed = [peer for peer in installed if peer != "flax"]
        if "flax" in (options.peers or ()):
            parser.error("Flax's models are written only in float32; leave it out of --peers")
    if options.peers is None:
        options.peers = installed
    if missing := sorted({*options.peers, *["torch"] * options.compile} - set(installed)):
        parser.error(f"not installed: {', '.join(missing)}; the extra 'bench' has the peers")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    rows = {}
    print_machine()
    print(f"Peers: {', '.join(options.peers) or 'none'}")
    print(HEADING, flush=True)
    for row in options.rows:
        rows[row] = measure(row, options)
        print(report(row, rows[row]), flush=True)
        write_results(options.json, device=options.device, precision=options.precision, rows=rows)


if __name__ == "__main__":
    main()
