"""Times pretrained models in float32: a ResNet beside PyTorch, and GPT-2 beside transformers."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import OURS, Contender, compare, judged, report_rows, row_parser
from benchmarks.worker import Case

TARGETS = {"resnet-batch-1": 1.3, "resnet-batch-16": 1.3, "gpt2-generate": 1.2}
PROMPT_TOKENS = 16


def images(batch: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((batch, size, size, 3), np.float32)


def prompt(vocab: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocab, size=(1, PROMPT_TOKENS))


def checked_case(step: Any, parameters: int) -> Case:
    """`step` returns its finished result, whose classes or tokens the contenders must agree on."""
    result = np.asarray(step())
    answer = result.argmax(-1) if result.dtype.kind == "f" else result
    return Case(step, parameters=parameters, notes={"answer": answer.tolist()})


def torch_case(model: Any, step: Any) -> Case:
    import torch

    torch.set_flush_denormal(True)  # As XLA does.
    return checked_case(torch.inference_mode()(step), sum(p.numel() for p in model.parameters()))


def resnet_in_fluxlet(name: str, batch: int, size: int) -> Case:
    # Each process imports only its own framework.
    import fluxlet as fl

    model = fl.models.resnet(name)
    predict, x = fl.jit(model), fl.cpu(images(batch, size))
    return checked_case(
        lambda: predict(x).block_until_ready(), sum(p.size for p in fl.params(model))
    )


def resnet_in_torch(name: str, batch: int, size: int, channels_last: bool) -> Case:
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.torch_resnet import ResNet

    def find(file: str) -> Path:
        return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))

    config = json.loads(find("config.json").read_text())
    model = ResNet(int(config["architecture"].removeprefix("resnet")), config["num_classes"])
    model.load_state_dict(load_file(find("model.safetensors")))
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = model.eval().to(memory_format=layout)
    x = torch.from_numpy(images(batch, size)).permute(0, 3, 1, 2).clone(memory_format=layout)
    return torch_case(model, lambda: model(x))


def gpt2_in_fluxlet(name: str, tokens: int) -> Case:
    import fluxlet as fl

    model = fl.models.gpt2(name)
    ids = prompt(model.wte.weight.shape[0])
    count = sum(p.size for p in fl.params(model))
    return checked_case(lambda: model.generate(ids, tokens, stop_at_end=False), count)


def gpt2_in_transformers(name: str, tokens: int) -> Case:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained(name).eval()
    # transformers uses the weights where they lie in the file. GPT-2's are unaligned there, which
    # would halve its speed.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    model.generation_config.eos_token_id = None
    ids = torch.from_numpy(prompt(model.config.vocab_size))
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "do_sample": False}
    return torch_case(model, lambda: model.generate(ids, **options))


def contenders(row: str, options: argparse.Namespace) -> dict[str, Contender]:
    def contender(factory: str, **arguments: Any) -> Contender:
        return Contender(f"benchmarks.inference:{factory}", arguments, {"JAX_PLATFORMS": "cpu"})

    if row == "gpt2-generate":
        shared = {"name": options.gpt2, "tokens": options.tokens}
        return {name: contender(f"gpt2_in_{name}", **shared) for name in (OURS, "transformers")}
    shared = {"name": options.resnet, "batch": int(row.rpartition("-")[2]), "size": options.size}
    return {
        OURS: contender("resnet_in_fluxlet", **shared),
        "torch": contender("resnet_in_torch", channels_last=False, **shared),
        "torch-channels-last": contender("resnet_in_torch", channels_last=True, **shared),
    }


def measure(row: str, options: argparse.Namespace) -> dict[str, Any]:
    results = compare(contenders(row, options), rounds=options.rounds, seconds=options.seconds)
    answers = {name: result.pop("notes")["answer"] for name, result in results.items()}
    if any(answer != answers[OURS] for answer in answers.values()):
        raise RuntimeError(f"the contenders' answers differ: {answers}")
    items = options.tokens if row == "gpt2-generate" else len(answers[OURS])
    for result in results.values():
        result["items_per_s"] = 1e3 * items / result["step_ms"]
    return judged(results, TARGETS[row])


def main() -> None:
    parser = row_parser("inference", __doc__, TARGETS, seconds=0.5)
    add = parser.add_argument
    add("--resnet", default="timm/resnet50.a1_in1k", help="a Hugging Face id or a folder")
    add("--gpt2", default="distilbert/distilgpt2", help="a Hugging Face id or a folder")
    add("--size", type=int, default=224, help="the images' height and width")
    add("--tokens", type=int, default=64, help=f"generated greedily after {PROMPT_TOKENS}")
    columns = {"step_ms": "ms", "items_per_s": "items/s", "peak_mib": "peak MiB"}
    report_rows(parser.parse_args(), measure, columns)


if __name__ == "__main__":
    main()
