"""Comparing a loaded model with transformers' own, in outputs and in every gradient."""

import copy
import tempfile

import numpy as np
import pytest

import fluxlet as fl
from tests.oracle import assert_close, normal

torch = pytest.importorskip("torch")

TOLERANCE = 1e-4


def padded_batch(vocab=40, length=9, padding=0):
    """Ids and a mask: a whole row, one padded on the right and one on the left."""
    ids = np.random.default_rng(0).integers(3, vocab, (3, length))
    mask = np.ones_like(ids)
    mask[1, -3:] = mask[2, :4] = 0
    return np.where(mask, ids, padding), mask


def tensors(**arrays):
    return {name: torch.from_numpy(np.asarray(array)) for name, array in arrays.items()}


def result_of(theirs, **inputs):
    result = theirs(**tensors(**inputs))
    return result.logits if "logits" in result else result.last_hidden_state


def greedy_alone(theirs, prompts, count, **options):
    """transformers' new tokens for each prompt on its own."""
    replies = []
    for prompt in prompts:
        inputs = tensors(input_ids=[prompt], attention_mask=np.ones((1, len(prompt)), int))
        ids = theirs.generate(**inputs, max_new_tokens=count, do_sample=False, **options)[0]
        replies.append(ids[1 if theirs.config.is_encoder_decoder else len(prompt) :].tolist())
    return replies


def assert_matches(ours, arguments, theirs, expected, real=None):
    """`ours(*arguments)` is the tensor `expected`, at any tokens that `real` marks."""
    where = np.ones(expected.shape, np.float32)
    if real is not None and expected.ndim == 3:
        where *= real[..., None]
    projection = normal(*expected.shape) * where

    def loss(model):
        y = model(*arguments)
        return (y * projection).sum(), y

    run = fl.jit(lambda model: fl.value_and_gradient(loss, model, has_aux=True, training=False))
    (_, actual), gradients = run(ours)
    assert_close(actual * where, expected.detach().numpy() * where, TOLERANCE)
    (expected * torch.from_numpy(projection)).sum().backward()
    reference = _gradients_as_a_model(theirs)
    scale = max(np.abs(array).max() for array in reference.values())
    for path, gradient in gradients.items():
        # Some gradients, such as that of the keys' bias, are zero but for rounding.
        size = max(np.abs(reference[path]).max(), scale / 100)
        np.testing.assert_allclose(gradient, reference[path], 0, TOLERANCE * size, err_msg=path)


def _gradients_as_a_model(theirs):
    """They get our paths and layouts from the loader, which the outputs have just checked."""
    holder = copy.deepcopy(theirs)
    for weight, original in zip(holder.parameters(), theirs.parameters(), strict=True):
        weight.detach().copy_(0 if original.grad is None else original.grad)
    with tempfile.TemporaryDirectory() as folder:
        holder.save_pretrained(folder)
        return {path: np.asarray(p.value) for path, p in fl.params(fl.models.load(folder)).items()}


def reopened(model, folder):
    """`model` in transformers, through `fl.models.save`. Every array must find its place."""
    import transformers

    fl.models.save(folder, model)
    build = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    theirs, report = build.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return theirs.eval()
