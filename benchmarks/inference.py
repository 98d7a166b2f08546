"""Times `fl.inference` on pretrained models, beside ONNX Runtime and PyTorch."""

import argparse
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import OURS, Contender, compare, cores, judged, report_rows, row_parser
from benchmarks.worker import Case, align_weights


class Row(NamedTuple):
    model: str
    batch: int
    precision: str | None
    target: float


ROWS = {
    "resnet-1": Row("resnet", 1, None, 1.05),
    "resnet-16": Row("resnet", 16, None, 1.2),
    "bert": Row("bert", 1, None, 1.15),
    "resnet-1-bf16": Row("resnet", 1, "bf16", 1.1),
    "resnet-16-bf16": Row("resnet", 16, "bf16", 1.1),
    "bert-bf16": Row("bert", 1, "bf16", 1.1),
}
TOLERANCES = {None: 1e-4, "bf16": 0.05}
"""For the distance between two contenders' results, relative to the length of one."""


def inputs(model: str, batch: int, size: int) -> list[np.ndarray]:
    """Images with their channels last, or token ids and their mask."""
    rng = np.random.default_rng(0)
    if model == "resnet":
        return [rng.standard_normal((batch, size, size, 3), np.float32)]
    return [rng.integers(1, 32, (batch, size)), np.ones((batch, size), np.int64)]


def channels_first(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(0, 3, 1, 2)) if array.ndim == 4 else array


def checked_case(step: Callable[[], Any], convert: Callable[[Any], Any] = lambda y: y) -> Case:
    """`step` returns its finished result, on which the contenders must agree."""
    return Case(step, notes={"answer": np.asarray(convert(step()), np.float32).tolist()})


def in_fluxlet(model: str, name: str, batch: int, size: int, precision: str | None) -> Case:
    # Each process imports only its own framework.
    import fluxlet as fl

    loaded = fl.models.load(name)
    predict = fl.inference(loaded if model == "resnet" else loaded.features, precision=precision)
    arrays = fl.cpu(inputs(model, batch, size))
    return checked_case(lambda: predict(*arrays).block_until_ready())


def torch_resnet(name: str) -> Any:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.torch_resnet import ResNet

    def find(file: str) -> Path:
        return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))

    config = json.loads(find("config.json").read_text())
    model = ResNet(int(config["architecture"].removeprefix("resnet")), config["num_classes"])
    model.load_state_dict(load_file(find("model.safetensors")))
    return model.eval()


def torch_bert(name: str) -> Any:
    """The encoder, which gives the last hidden states."""
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.BertModel.from_pretrained(name, add_pooling_layer=False)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return self.bert(ids, mask).last_hidden_state

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = Encoder().eval()
    align_weights(model)
    return model


TORCH_MODELS = {"resnet": torch_resnet, "bert": torch_bert}


def in_torch(
    model: str, name: str, batch: int, size: int, precision: str | None, channels_last: bool = False
) -> Case:
    import torch

    torch.set_flush_denormal(True)  # As XLA does.
    dtype = torch.bfloat16 if precision else torch.float32
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = TORCH_MODELS[model](name).to(dtype, memory_format=layout)
    arrays = [torch.from_numpy(channels_first(x)) for x in inputs(model, batch, size)]
    if model == "resnet":
        arrays = [arrays[0].to(dtype, memory_format=layout, copy=True)]
    return checked_case(torch.inference_mode()(lambda: network(*arrays)), torch.Tensor.float)


def exported(model: str, name: str, batch: int, size: int, folder: Path) -> Path:
    """PyTorch's model as an ONNX file for exactly these shapes, unless `folder` has it already."""
    file = folder / f"{re.sub(r'[^A-Za-z0-9]', '-', name)}-{batch}-{size}.onnx"
    if not file.exists():
        import torch

        arrays = tuple(torch.from_numpy(channels_first(x)) for x in inputs(model, batch, size))
        folder.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(TORCH_MODELS[model](name), arrays, file, verbose=False)
    return file


def in_onnxruntime(
    model: str, file: str, batch: int, size: int, channels_last: bool = False
) -> Case:
    """With its default, full optimisation of the graph, and a thread for each core."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")  # As XLA does.
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    arrays = inputs(model, batch, size)
    feed = dict(zip(names, arrays if channels_last else map(channels_first, arrays), strict=True))
    return checked_case(lambda: session.run(None, feed)[0])


def contenders(row: Row, options: argparse.Namespace) -> dict[str, Contender]:
    name, size = (
        getattr(options, row.model),
        options.size if row.model == "resnet" else options.tokens,
    )

    def contender(factory: str, **arguments: Any) -> Contender:
        arguments |= {"model": row.model, "batch": row.batch, "size": size}
        return Contender(f"benchmarks.inference:{factory}", arguments, {"JAX_PLATFORMS": "cpu"})

    shared = {"name": name, "precision": row.precision}
    found = {OURS: contender("in_fluxlet", **shared), "torch": contender("in_torch", **shared)}
    if row.model == "resnet":
        found["torch-channels-last"] = contender("in_torch", channels_last=True, **shared)
    if row.precision is None:
        file = exported(row.model, name, row.batch, size, options.exports)
        found["onnxruntime"] = contender("in_onnxruntime", file=str(file))
    return found


def check_answers(answers: dict[str, Any], precision: str | None) -> None:
    ours = np.array(answers[OURS])
    for name, answer in answers.items():
        distance = np.linalg.norm(answer - ours) / np.linalg.norm(ours)
        if not distance <= TOLERANCES[precision]:
            raise RuntimeError(f"the answer of {name} differs from ours by {distance:.2g}")


def measure(title: str, options: argparse.Namespace) -> dict[str, Any]:
    row = ROWS[title]
    results = compare(contenders(row, options), rounds=options.rounds, seconds=options.seconds)
    check_answers({name: r.pop("notes")["answer"] for name, r in results.items()}, row.precision)
    return judged(results, row.target)


def main() -> None:
    parser = row_parser("inference", __doc__, ROWS, seconds=0.5)
    add = parser.add_argument
    add("--resnet", default="timm/resnet50.a1_in1k", help="a Hugging Face id or a folder")
    add("--bert", default="google-bert/bert-base-uncased", help="a Hugging Face id or a folder")
    add("--size", type=int, default=224, help="the images' height and width")
    add("--tokens", type=int, default=128, help="the length of BERT's text")
    columns = {"step_ms": "ms", "first_step_s": "first, s", "peak_mib": "peak MiB"}
    with tempfile.TemporaryDirectory() as temporary:
        add("--exports", type=Path, default=temporary, help="keep the ONNX files in this folder")
        report_rows(parser.parse_args(), measure, columns)


if __name__ == "__main__":
    main()
