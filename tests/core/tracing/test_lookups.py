"""Lookups are found only where they add up to the very gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet.core.tracing.lookups import lookups_behind
from tests.oracle import assert_close, normal

TABLE, IDS = normal(6, 2, 3), np.int32([5, -2, 0, 5, 9, -8])


def of(use):
    return jax.grad(lambda table, ids: jnp.sin(use(table, ids)).sum())


plain = of(lambda table, ids: table[ids])

ROWS = {
    "strays as indexing takes them": plain,
    "strays dropped": of(lambda t, ids: t.at[ids].get(mode="fill", fill_value=0)),
    "strays clipped": of(lambda t, ids: t.at[ids].get(mode="clip")),
    "narrow indices": of(lambda t, ids: t[ids.astype(np.uint8)]),
    "a dynamic slice": of(lambda t, ids: jax.lax.dynamic_slice_in_dim(t, ids[0], 3)),
    "a fixed row and a fixed slice": of(lambda t, ids: t[ids] * t[-1] * t[1:5:2].sum()),
    "mapped along the last axis": of(lambda t, ids: jax.vmap(lambda i: t[i], out_axes=2)(ids)),
    "inside jax.jit": jax.jit(of(lambda t, ids: t[ids] * t[ids[::-1]])),
    "scaled and added": lambda t, ids: t.sum() * plain(t, ids) + -plain(t, ids + 1) / 3,
    "unused": of(lambda t, ids: ids * 1.0),
}
WHOLE = {
    "also used whole": of(lambda t, ids: t[ids] * t.sum()),
    "columns": of(lambda t, ids: t[:, ids % 2]),
    "parts of rows": of(lambda t, ids: t[ids, 1]),
    "part of a slice": of(lambda t, ids: jax.lax.dynamic_slice(t, (ids[0], 0, 0), (1, 1, 3))),
    "fixed columns": of(lambda t, ids: t[1:, 1:]),
    "padded with ones": lambda t, ids: jax.lax.pad(t, 1.0, [(1, 0, 0), (0, 0, 0), (0, 0, 0)]),
    "cropped": lambda t, ids: jax.lax.pad(t, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "rounded to 8 bits": lambda t, ids: plain(t, ids).astype(jnp.float8_e5m2).astype(t.dtype),
    "a number added": lambda t, ids: plain(t, ids) + 1,
    "a row added to all": lambda t, ids: plain(t, ids) + plain(t[:1], ids),
    "a mask": lambda t, ids: plain(t, ids) * t,
    "a reciprocal": lambda t, ids: 1 / plain(t, ids),
    "added to ones": lambda t, ids: jnp.ones_like(t).at[ids].add(t),
    "set, not added": lambda t, ids: jnp.zeros_like(t).at[ids].set(t),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_lookups_add_up_to_the_gradient(name):
    @jax.jit
    def both(table, ids):
        gradient = ROWS[name](table, ids)
        return lookups_behind(gradient).dense(table.shape, table.dtype), gradient

    assert_close(*both(TABLE, IDS), 1e-6)


@pytest.mark.parametrize("name", WHOLE)
def test_what_only_looks_alike_has_none(name):
    assert jax.eval_shape(lambda *a: lookups_behind(WHOLE[name](*a)), TABLE, IDS) is None
