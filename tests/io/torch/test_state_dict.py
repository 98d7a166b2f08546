import functools
import re

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

# Before test_load is imported, since pytest may keep that module half run once it is skipped.
pytest.importorskip("torch")

import fluxlet as fl
from fluxlet import nn, ops
from tests.io.torch.test_load import PAIRS, assert_same_function, on_images, on_vectors, tn, torch
from tests.models import folders
from tests.models.folders import save_t5, save_vision
from tests.nn.cases import CASES, each
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

# Where PyTorch's side of the pair is not the usual counterpart, but another that also loads.
RENAMES = {
    "stacked lstm": lambda name: name[2:].replace("_l0", f"_l{int(name[0]) // 2}"),
    "layers": lambda name: name[2:] if name[0] == "0" else name[2:].replace("_l0", "_l2"),
    "transformer": {"": "layers"},
    "spectral norms and slopes around a flatten": lambda name: re.sub(
        r"^2\.parametrizations\.weight\.(?:(orig)inal|0\._(.))", r"2.weight_\1\2", name
    ),
}


def scrambled(model):
    state = dict(fl.state(model))
    for seed, (path, array) in enumerate(state.items()):
        if jnp.issubdtype(array.dtype, jnp.floating):
            values = 0.4 * normal(*array.shape, seed=seed)
            state[path] = 1 + values**2 if "var" in path else values
    fl.load_state(model, state)
    return model


def filled(module, arrays):
    module.load_state_dict({name: torch.from_numpy(a) for name, a in arrays.items()}, strict=True)
    return module.eval()


def assert_same_weights(actual, expected):
    for (path, array), wanted in zip(
        fl.state(actual).items(), fl.state(expected).values(), strict=True
    ):
        if jnp.issubdtype(array.dtype, jnp.floating):
            np.testing.assert_array_equal(array, wanted, path)


@pytest.mark.parametrize("name", PAIRS)
def test_pytorch_takes_it_strictly_and_computes_the_same(name):
    build, counterpart, call, shape = PAIRS[name]
    ours = scrambled(build())
    theirs = filled(counterpart(), fl.to_torch(ours, RENAMES.get(name)))
    assert_same_function(ours, theirs, call, normal(*shape))


@each(CASES)
def test_load_torch_undoes_it(case):
    layer, other = case.build(), case.build()
    for param in fl.params(other):
        param.set_value(np.zeros(param.shape))
    assert_same_weights(fl.load_torch(other, fl.to_torch(layer)), layer)


@pytest.mark.parametrize("bias", [True, False])
def test_attention_over_keys_of_another_size(bias):
    ours = scrambled(nn.MultiHeadAttention(4, 2, key_size=3, value_size=5, bias=bias))
    theirs = tn.MultiheadAttention(4, 2, bias=bias, kdim=3, vdim=5, batch_first=True)
    inputs = normal(2, 3, 4), normal(2, 6, 3), normal(2, 6, 5)
    expected = filled(theirs, fl.to_torch(ours))(*map(torch.from_numpy, inputs))[0]
    assert_close(fl.jit(ours)(*inputs), expected.detach())


def test_a_flatten_inside_a_call_is_warned_of_and_can_be_named():
    class Net(fl.Module):
        def __init__(self):
            self.conv, self.fc = nn.Conv((3, 3), 2, 3), nn.Dense(12, 2)

        def __call__(self, x):
            return self.fc(nn.flatten(self.conv(x)))

    with pytest.warns(UserWarning, match=r"flattened=\{'fc': 3\}") as caught:
        fl.to_torch(ours := Net())
    assert caught[0].filename == __file__
    theirs = tn.Sequential(tn.Conv2d(2, 3, 3), tn.Flatten(), tn.Linear(12, 2))
    arrays = fl.to_torch(ours, {"conv": "0", "fc": "2"}, flattened={"fc": 3})
    assert_same_function(ours, filled(theirs, arrays), on_images, normal(2, 4, 4, 2))


def tied():
    embed, shared = nn.Embedding(4, 4), nn.Dense(4, 4)
    return nn.Chain(
        embed, shared, fl.remat(shared), nn.Dense(4, 4, init=embed.weight.T, bias=False)
    )


def test_ties_are_under_every_name_and_wrappers_under_none():
    shared = tn.Linear(4, 4)
    theirs = tn.Sequential(tn.Embedding(4, 4), shared, shared, tn.Linear(4, 4, bias=False))
    arrays = fl.to_torch(ours := scrambled(tied()))
    assert_same_function(ours, filled(theirs, arrays), on_vectors, np.array([[0, 3, 1]]))
    assert_same_weights(fl.load_torch(tied(), arrays), ours)


@pytest.mark.parametrize("base", [lambda model: model, nn.quantize])
def test_adapters_are_merged_and_the_model_keeps_them(base):
    ours = nn.lora(base(nn.Chain(nn.Dense(4, 4), ops.relu, nn.Dense(4, 4))), 2, where=["layers.0"])
    ours[0].lora.b.set_value(normal(2, 4))
    theirs = filled(tn.Sequential(tn.Linear(4, 4), tn.ReLU(), tn.Linear(4, 4)), fl.to_torch(ours))
    assert_same_function(ours, theirs, on_vectors, normal(3, 4))
    assert ours[0].lora.b.trainable


def test_an_adapter_that_breaks_a_tie_is_warned_of():
    with pytest.warns(UserWarning, match=r"'layers\.3' is tied"):
        fl.to_torch(nn.lora(tied(), 2, where=["layers.3"]))


@pytest.mark.parametrize(
    ("convert", "dtype"), [(fl.bf16, np.float32), (fl.f16, np.float16), (fl.f64, np.float64)]
)
def test_every_precision_arrives_exactly_in_a_copy(convert, dtype):
    model = convert(nn.Embedding(3, 2))
    expected, (array,) = np.array(model.weight.value, dtype), fl.to_torch(model).values()
    np.testing.assert_array_equal(array, expected, strict=True)
    torch.from_numpy(array).zero_()
    np.testing.assert_array_equal(np.array(model.weight.value, dtype), expected)


def test_what_pytorch_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="for each input channel"):
        fl.to_torch(nn.WeightNorm(nn.ConvTranspose((2,), 4, 4)))
    with pytest.raises(TypeError, match="expects a model; got a str"):
        fl.to_torch("model.safetensors")


PRETRAINED = [
    (folders.save_bert, "BertForMaskedLM"),
    (folders.save_bert, "BertForSequenceClassification"),
    (folders.save_bert, "RobertaForMaskedLM"),
    (folders.save_bert, "DistilBertForMaskedLM"),
    (folders.save_gpt2, "GPT2LMHeadModel"),
    (folders.save_llama, "Qwen2ForCausalLM"),
    (save_t5, "T5ForConditionalGeneration"),
    (folders.save_whisper, "WhisperForConditionalGeneration"),
    (save_vision, "ViTForImageClassification"),
    (save_vision, "ViTModel"),
    (save_vision, "Dinov2Model"),
    (functools.partial(save_vision, use_swiglu_ffn=True), "Dinov2ForImageClassification"),
    (save_vision, "ConvNextForImageClassification"),
    (save_vision, "ResNetForImageClassification"),
    (folders.save_resnet, 18),
]


@pytest.mark.parametrize(("save", "kind"), PRETRAINED, ids=[str(kind) for _, kind in PRETRAINED])
def test_a_pretrained_model_has_the_state_dict_that_it_came_from(save, kind, tmp_path):
    expected = {name: tensor.numpy() for name, tensor in save(tmp_path, kind).state_dict().items()}
    model = fl.models.load(tmp_path)
    np.testing.assert_equal(fl.to_torch(model), expected)
    doubled = {name: 2 * array for name, array in expected.items()}
    np.testing.assert_equal(fl.to_torch(fl.load_torch(model, doubled)), doubled)
    fl.load_torch(model, load_file(tmp_path / "model.safetensors"))  # It has a tied weight once.
    np.testing.assert_equal(fl.to_torch(model), expected)
