"""Times greedy generation at batch 1, beside transformers and the memory's bandwidth.

Each token reads every weight once. The `read` contenders only read as many bytes, each in its own
way, and the fastest of them gives the most tokens a second that the memory allows in float32.
"""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import (
    OURS,
    Contender,
    compare,
    cores,
    print_machine,
    row_parser,
    write_results,
)
from benchmarks.worker import Case, align_weights

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
PROMPT_TOKENS, WINDOW = 16, 512
PRECISIONS = {"float32": OURS, "bf16": f"{OURS} bf16", "int8": f"{OURS} int8"}
WAYS_TO_READ = ("numpy max", "numpy dot", "torch sum", "our product")
BANDWIDTH_TARGET, GAIN_TARGETS = 0.75, {"bf16": 1.7, "int8": 2.5}


def prompt(vocab: int) -> list[int]:
    return np.random.default_rng(0).integers(vocab, size=PROMPT_TOKENS).tolist()


def in_precision(model: Any, precision: str) -> Any:
    # Each process imports only its own framework.
    import fluxlet as fl

    conversions = {"float32": lambda model: model, "bf16": fl.bf16, "int8": fl.nn.quantize}
    return conversions[precision](model)


def in_fluxlet(name: str, tokens: int, precision: str) -> Case:
    import fluxlet as fl

    model = in_precision(fl.models.load(name), precision)
    ids = prompt(model._embedding().vocab)

    def step() -> list[int]:
        return fl.generate(model, [ids], tokens, temperature=0, end_tokens=[])[0]

    return Case(step, notes={"answer": step()})


def in_transformers(name: str, tokens: int, precision: str) -> Case:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_flush_denormal(True)  # As XLA does.
    dtype = {"float32": torch.float32, "bf16": torch.bfloat16}[precision]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    align_weights(model)
    model.generation_config.eos_token_id = None
    ids = torch.tensor([prompt(model.config.vocab_size)])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "do_sample": False}

    @torch.inference_mode()
    def step() -> list[int]:
        return model.generate(ids, **options)[0, PROMPT_TOKENS:].tolist()

    return Case(step, notes={"answer": step()})


def reading(way: str, count: int) -> Case:
    """Reads `count` floats, or a few more, on all cores."""
    matrix = np.ones((math.ceil(count / 4096), 4096), np.float32)
    if way == "torch sum":
        import torch

        return Case(torch.from_numpy(matrix).sum)
    if way == "our product":
        import fluxlet as fl

        layer = fl.jit(fl.nn.Dense(*matrix.shape[::-1], bias=False, init=fl.Param(matrix).T))
        x = fl.cpu(matrix[:1])
        return Case(lambda: layer(x).block_until_ready())
    read = np.max if way == "numpy max" else lambda part: part @ part
    pool, parts = ThreadPoolExecutor(cores()), np.array_split(matrix.ravel(), cores())
    return Case(lambda: list(pool.map(read, parts)))


def weights_read(model: Any) -> int:
    """For each token: those of every Dense, the head included."""
    import fluxlet as fl

    layers = fl.modules(model).values()
    return sum(layer.weight.size for layer in layers if isinstance(layer, fl.nn.Dense))


def perplexity(model: Any, windows: np.ndarray) -> float:
    import fluxlet as fl

    loss = fl.jit(lambda ids: fl.losses.cross_entropy(model(ids[:, :-1]), ids[:, 1:]))
    return math.exp(np.mean([float(loss(window[None])) for window in windows]))


def contenders(name: str, count: int, tokens: int) -> dict[str, Contender]:
    def contender(factory: str, environment: dict[str, str], **arguments: Any) -> Contender:
        environment = {"JAX_PLATFORMS": "cpu", **environment}
        return Contender(f"benchmarks.generation:{factory}", arguments, environment)

    def generating(factory: str, precision: str) -> Contender:
        return contender(factory, {}, name=name, tokens=tokens, precision=precision)

    one_each = {"OPENBLAS_NUM_THREADS": "1"}  # NumPy is called from a thread on each core.
    return {
        **{title: generating("in_fluxlet", precision) for precision, title in PRECISIONS.items()},
        "transformers": generating("in_transformers", "float32"),
        "transformers bf16": generating("in_transformers", "bf16"),
        **{f"read: {w}": contender("reading", one_each, way=w, count=count) for w in WAYS_TO_READ},
    }


def measure(row: str, options: argparse.Namespace) -> dict[str, Any]:
    import fluxlet as fl

    model = fl.models.load(MODELS[row])
    count = weights_read(model)
    entrants = contenders(MODELS[row], count, options.tokens)
    results = compare(entrants, rounds=options.rounds, seconds=options.seconds)
    if (ours := results[OURS]["notes"]) != (theirs := results["transformers"]["notes"]):
        raise RuntimeError(f"the tokens in float32 differ: {ours} and {theirs}")
    for title, result in results.items():
        tokens = 1 if title.startswith("read: ") else options.tokens
        result["tokens_per_s"] = 1e3 * tokens / result["step_ms"]
    measured = {"bytes": 4 * count, "results": results, "perplexity": {}}
    if options.text:
        ids = np.array(model.tokenizer.encode(options.text.read_text()).ids)
        length = min(len(ids), options.text_tokens) // WINDOW * WINDOW
        if not length:
            raise ValueError(f"perplexity needs {WINDOW} tokens of text or more")
        windows = ids[:length].reshape(-1, WINDOW)
        measured["perplexity"] = {
            p: perplexity(in_precision(model, p), windows) for p in PRECISIONS
        }
    return measured


def report(row: str, measured: dict[str, Any]) -> None:
    rates = {title: result["tokens_per_s"] for title, result in measured["results"].items()}
    for title, result in measured["results"].items():
        print(f"{row:11} {title:20} {rates[title]:9.1f} {result['peak_mib']:9.0f}")
    allowed = max(rates[f"read: {way}"] for way in WAYS_TO_READ)
    print(
        f"  float32: {rates[OURS] / allowed:.0%} of what {allowed * measured['bytes'] / 1e9:.1f} "
        f"GB/s allows (target {BANDWIDTH_TARGET:.0%}), {rates[OURS] / rates['transformers']:.2f}x "
        "transformers"
    )
    for precision, target in GAIN_TARGETS.items():
        gain = rates[PRECISIONS[precision]] / rates[OURS]
        print(f"  {precision}: {gain:.2f}x our float32 (target {target}x)")
    for precision, value in measured["perplexity"].items():
        change = value / measured["perplexity"]["float32"] - 1
        print(f"  perplexity in {precision}: {value:.3f}, {change:+.2%}")


def main() -> None:
    parser = row_parser("generation", __doc__, MODELS, seconds=0.5)
    add = parser.add_argument
    add("--tokens", type=int, default=64, help=f"generated greedily after {PROMPT_TOKENS}")
    add("--text", type=Path, help="also measure the perplexity of this file's text")
    add("--text-tokens", type=int, default=4096, help=f"how much of it, {WINDOW} at a time")
    options = parser.parse_args()
    rows = {}
    print_machine()
    print(f"{'row':11} {'contender':20} {'tokens/s':>9} {'peak MiB':>9}")
    for row in options.rows:
        rows[row] = measure(row, options)
        report(row, rows[row])
        write_results(options.json, rows=rows)


if __name__ == "__main__":
    main()
