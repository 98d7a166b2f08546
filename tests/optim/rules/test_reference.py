"""Every rule against Optimisers.jl in float64, and Lion and Muon against Optax."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlet as fl
from fluxlet import optim
from tests.oracle import assert_close, normal, reference_cases

pytestmark = pytest.mark.usefixtures("quick_compilation")

CASES = {case["name"]: case for case in reference_cases("optimisers.json")}


def built(rule):
    if rule["type"] == "Chain":
        return optim.Chain(*map(built, rule["rules"]))
    arguments = {name: np.inf if value == "inf" else value for name, value in rule["args"].items()}
    return getattr(optim, rule["type"])(**arguments)


def float64(array):
    return jnp.asarray(array, jnp.float64)


@pytest.fixture(scope="module", params=["eager", "compiled step"])
def paths(request):
    """Each case's values after each step. All are groups of one optimiser, to compile just once."""
    model = {name: fl.Param(float64(case["x0"])) for name, case in CASES.items()}
    rule = optim.Groups(*((model[name], built(case["rule"])) for name, case in CASES.items()))
    if request.param == "eager":
        optimizer = optim.setup(rule, model)
        step = optimizer.update
    else:
        trainer = fl.Trainer(model, lambda m, g: sum((m[k] * g[k]).sum() for k in g), rule)
        optimizer, step = trainer.optimizer, trainer.step
    values = {name: [] for name in CASES}
    for k in range(12):
        for name, case in CASES.items():
            for change in case["adjust"]:
                if change["before_step"] == k:
                    optimizer.adjust(within=model[name], **change["set"])
        step({name: float64(case["grads"][k]) for name, case in CASES.items()})
        for name in CASES:
            values[name].append(np.asarray(model[name].value))
    assert request.param == "eager" or trainer.compilations == 1
    return values


@pytest.mark.parametrize("name", CASES)
def test_rule_matches_optimisers_jl(paths, name):
    np.testing.assert_allclose(paths[name], CASES[name]["xs"], rtol=1e-10, atol=1e-12)


def test_defaults_are_the_references():
    file = Path(__file__).parents[2] / "reference" / "optimisers.json"
    defaults = json.loads(file.read_text())["defaults"]
    del defaults["AccumGrad"]
    defaults["AdamW"]["weight_decay"] = 0.01
    for name, arguments in defaults.items():
        assert getattr(optim, name)() == built({"type": name, "args": arguments})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.Lion(0.01, betas=(0.8, 0.95)), optax.lion(0.01, 0.8, 0.95, weight_decay=0)),
        (optim.Muon(0.02, weight_decay=0.1), optax.contrib.muon(0.02, weight_decay=0.1)),
        (optim.AdamW(0.01, weight_decay=0.1), optax.adamw(0.01, weight_decay=0.1)),
        (
            optim.Chain(optim.ClipGlobalNorm(0.5), optim.Adam(0.01, eps=0.1)),
            optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.01, eps=0.1)),
        ),
    ],
    ids=["Lion", "Muon", "AdamW", "clipped Adam"],
)
def test_rule_matches_optax_in_float32(ours, theirs):
    shapes = {"wide": (3, 17), "tall": (6, 4), "bias": (37,)}
    start = {name: normal(*shape) for name, shape in shapes.items()}
    model = {name: fl.Param(x) for name, x in start.items()}
    optimizer, expected, state = optim.setup(ours, model), start, theirs.init(start)

    @jax.jit
    def their_step(x, state, grads):
        updates, state = theirs.update(grads, state, x)
        return optax.apply_updates(x, updates), state

    for k in range(6):
        grads = {name: normal(*shape, seed=k + 1) for name, shape in shapes.items()}
        optimizer.update(grads)
        expected, state = their_step(expected, state, grads)
    for name, x in start.items():
        assert_close(np.asarray(model[name].value) - x, np.asarray(expected[name]) - x, 1e-4)
