import random
import threading

import jax
import numpy as np
import pytest

import fluxlet as fl
from tests.core.models import Linear, X
from tests.oracle import assert_close


class Jittered(Linear):
    def __call__(self, x):
        return super().__call__(x) + (self.rng.random() if self.noisy else 0)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_host_generator_is_refused_only_if_it_is_drawn_from(make, compiled):
    model = Jittered()
    model.rng, model.noisy = make(0), False
    run = compiled(lambda model: model(X).sum(), model)
    assert_close(run(), model(X).sum())
    model.noisy = True
    with pytest.raises(TypeError, match=r"rng is a .*fl\.next_key"):
        run()


def test_a_generator_named_in_a_branch_that_is_never_taken_is_no_error(compiled):
    rng, noisy = np.random.default_rng(0), False
    run = compiled(lambda model: model.bias.sum() * 0 + (rng.normal() if noisy else 2), Linear())
    assert run() == 2
    noisy = True
    with pytest.raises(TypeError, match="rng is a Generator"):
        run()


@pytest.mark.parametrize(
    "draw", [lambda: np.random.normal(), lambda: random.random(), np.random.normal, random.random]
)
def test_the_global_host_generators_are_refused(draw):
    with pytest.raises(TypeError, match=r"fl\.next_key"):
        fl.jit(lambda x: x + draw())(X)


@pytest.mark.parametrize(
    "run", [lambda f: fl.vmap(f)(X), lambda f: fl.scan(lambda c, x: (c, f(x)), None, X)]
)
def test_examples_and_iterations_do_not_share_one_host_draw(run):
    with pytest.raises(TypeError, match=r"drew from numpy\.random"):
        run(lambda x: x + np.random.normal())


def test_draws_in_another_thread_are_not_blamed_on_the_function():
    loader = threading.Thread(target=np.random.normal)

    def f(x):
        loader.start()
        loader.join()
        return x * np.pi + 0 * jax.random.normal(fl.next_key())

    assert_close(fl.jit(f)(X), X * np.pi)
