"""Comparisons with independent oracles, shared by all tests."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np


def reference_cases(file, *ops):
    """The cases of a file in tests/reference, with their arrays decoded to float64."""

    def decode(entry):
        if entry.keys() == {"shape", "data"}:
            return np.array([float(number) for number in entry["data"]]).reshape(entry["shape"])
        return entry

    text = (Path(__file__).parent / "reference" / file).read_text()
    cases = json.loads(text, object_hook=decode)["cases"]
    return [case for case in cases if not ops or case["op"] in ops]


def normal(*shape, seed=0, dtype=np.float32):
    """Seeded normal numbers; different shapes give unrelated ones."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=2e-5):
    """Equal shapes, and the largest error within `tolerance` of the largest expected value."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def value_and_gradients(f, *args):
    """`f(*args)`, then the gradient of a seeded projection of it for each argument."""

    def run(*args):
        y, pull_back = jax.vjp(f, *args)
        return y, *pull_back(jnp.asarray(normal(*y.shape, seed=1), y.dtype))

    return jax.jit(run)(*args)


def assert_matches_float64(f, oracle, *args, tolerance=2e-5):
    """`f` in the arguments' dtype agrees with `oracle` in float64, in value and every gradient."""
    actual = value_and_gradients(f, *args)
    with jax.enable_x64():
        expected = value_and_gradients(oracle, *(np.asarray(a, np.float64) for a in args))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == args[0].dtype
        assert_close(ours, theirs, tolerance)


def kernels_in(program):
    """The names of the native kernels that a lowered or compiled program calls."""
    return set(re.findall(r'kernel = "(\w+)"', program.as_text()))
