"""Times a step of fine-tuning a pretrained model in float32, beside transformers with peft."""

import argparse
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.harness import OURS, Contender, compare, judged, report_rows, row_parser
from benchmarks.worker import Case, align_weights

TARGET = 1.5
RATE, RANK = 2e-4, 8


def tokens(vocab: int, batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Random ids, and each one's successor, which the last lacks."""
    ids = np.random.default_rng(0).integers(vocab, size=(batch, length))
    return ids, np.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=-100)


def checked_case(step: Callable[[], Any], trained: Iterable[int]) -> Case:
    """`step` returns its loss. The contenders must agree on the first, and on how much trains."""
    return Case(step, wait=float, parameters=sum(trained), notes={"loss": float(step())})


def fluxlet_case(model: Any, loss: Callable[..., Any], *batch: Any) -> Case:
    # Each process imports only its own framework.
    import fluxlet as fl

    trainer, batch = fl.Trainer(model, loss, fl.optim.AdamW(RATE)), fl.cpu(batch)
    sizes = [param.size for param in fl.params(model) if param.trainable]
    return checked_case(lambda: trainer.step(*batch), sizes)


def transformers_case(model: Any, **inputs: Any) -> Case:
    import torch

    torch.set_flush_denormal(True)  # As XLA does.
    align_weights(model)
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, fused=True)

    def step() -> Any:
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return checked_case(step, [parameter.numel() for parameter in trained])


def lora_in_fluxlet(name: str, batch: int, length: int) -> Case:
    import fluxlet as fl

    def loss(model: Any, ids: Any, successors: Any) -> Any:
        return fl.losses.cross_entropy(model(ids), successors)

    model = fl.nn.lora(fl.models.load(name), RANK)
    return fluxlet_case(model, loss, *tokens(len(model.embed.weight), batch, length))


def lora_in_transformers(name: str, batch: int, length: int) -> Case:
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    ids = torch.from_numpy(tokens(base.config.vocab_size, batch, length)[0])
    model = peft.get_peft_model(base, config)
    return transformers_case(model, input_ids=ids, labels=ids, use_cache=False)


def sentences(vocab: int, batch: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids, their mask and one of two classes, for texts of a quarter of `length` or more."""
    rng = np.random.default_rng(0)
    mask = np.arange(length) < np.linspace(length // 4, length, batch).round()[:, None]
    return rng.integers(1, vocab, mask.shape) * mask, mask, rng.integers(2, size=batch)


def head_weight(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((size, 2), np.float32) / size**0.5


def classifier_in_fluxlet(name: str, batch: int, length: int, dropout: float) -> Case:
    import fluxlet as fl

    def loss(model: Any, ids: Any, mask: Any, classes: Any) -> Any:
        return fl.losses.cross_entropy(model(ids, mask), classes)

    model = fl.models.load(name, classes=2, dropout=dropout)
    model.head["score"].weight.set_value(head_weight(model.embed.size))
    data = sentences(model.embed.vocab, batch, length)
    # The contenders drop different entries, so they are compared in test mode.
    notes = {"loss": float(fl.jit(loss)(model, *data))}
    return replace(fluxlet_case(model, loss, *data), notes=notes)


def classifier_in_transformers(name: str, batch: int, length: int, dropout: float) -> Case:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **rates)
    ids, mask, classes = map(torch.from_numpy, sentences(model.config.vocab_size, batch, length))
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": classes}
    with torch.no_grad():
        model.classifier.weight.copy_(torch.from_numpy(head_weight(model.config.hidden_size).T))
        notes = {"loss": float(model(**inputs).loss)}
    return replace(transformers_case(model, **inputs), notes=notes)


_MINILM = {"name": "sentence-transformers/all-MiniLM-L6-v2", "batch": 32, "length": 64}
ROWS: dict[str, dict[str, Any]] = {
    "lora": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "batch": 4, "length": 256},
    "classifier": _MINILM | {"dropout": 0.1},
    "classifier-no-dropout": _MINILM | {"dropout": 0.0},
}
"""The arguments of each row's two functions, which are named after its first word."""


def measure(row: str, options: argparse.Namespace) -> dict[str, Any]:
    stem = f"benchmarks.fine_tuning:{row.partition('-')[0]}_in_"
    contenders = {
        name: Contender(stem + name, ROWS[row], {"JAX_PLATFORMS": "cpu"})
        for name in (OURS, "transformers")
    }
    results = compare(contenders, rounds=options.rounds, seconds=options.seconds)
    losses = {name: result.pop("notes")["loss"] for name, result in results.items()}
    if not math.isclose(*losses.values(), rel_tol=1e-4):
        raise RuntimeError(f"the contenders' first losses differ: {losses}")
    return judged(results, TARGET)


def main() -> None:
    options = row_parser("fine_tuning", __doc__, ROWS, seconds=2.0).parse_args()
    report_rows(options, measure, {"step_ms": "step ms", "peak_mib": "peak MiB"})


if __name__ == "__main__":
    main()
