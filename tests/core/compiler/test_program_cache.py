import gc

import jax
import numpy as np

import fluxlet as fl
from fluxlet.core.compiler import program_cache


def test_the_least_recently_used_programs_are_let_go(monkeypatch):
    def live_programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(program_cache, "MAX_PROGRAMS", 3)
    compiled, before = fl.jit(lambda x: x.sum()), live_programs()
    for size in range(2, 7):
        assert [compiled(np.ones(n)).item() for n in (1, size)] == [1, size]
    assert compiled.compilations == 6
    assert live_programs() <= before + 3
    assert (compiled(np.ones(5)), compiled.compilations) == (5, 6)
    assert (compiled(np.ones(2)), compiled.compilations) == (2, 7)
