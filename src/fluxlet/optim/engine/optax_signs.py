"""Finding out, in trials on small arrays, what the signs mean to an Optax transformation.

Optax adds its updates and we subtract ours, but a gradient is the same to both.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from fluxlet.optim.rules.base import State
from fluxlet.optim.rules.optax import Transformation

Types = Mapping[str, ShapeDtypeStruct]
"""The shape and dtype of each Param, by path."""

# A schedule, or an accumulation, may keep the first updates at zero.
_MOST_TRIAL_STEPS = 100_000
# Updates of many sizes, since a transformation may act only beyond some bound.
_TRIAL_SIZES = np.tile(np.logspace(-6, 6, 13, dtype=np.float32), 20)


def signs_of_slopes(optax: Transformation, types: Types) -> set[int]:
    """-1 if it opposes some Param's gradient, and 1 if it follows one."""
    gradients = _ramps(types)
    weights = {k: np.zeros_like(g) for k, g in gradients.items()}

    def step(carry: tuple[Array, State, Array]) -> tuple[Array, State, Array]:
        updates, state = optax.update(jax.device_put(gradients), carry[1], jax.device_put(weights))
        slopes = [jnp.vdot(updates[k], g).real for k, g in gradients.items()]
        return carry[0] + 1, state, jnp.stack(slopes).astype(np.float32)

    def undecided(carry: tuple[Array, State, Array]) -> Array:
        return (carry[0] < _MOST_TRIAL_STEPS) & ~carry[2].any()

    @jax.jit
    def trial() -> Array:
        first = step((jnp.int32(0), optax.init(weights), jnp.zeros(0)))
        return jax.lax.while_loop(undecided, step, first)[2]

    slopes = np.asarray(trial())
    return {sign for sign in (-1, 1) if (sign * slopes > 0).any()}


def gives_updates(signs: set[int], last: bool) -> bool:
    """Whether these `signs_of_slopes` are a whole optimiser's, and not a change to gradients."""
    if last and signs != {-1}:
        raise ValueError(
            "this Optax transformation ends an optim.Chain, but does not seem to be a whole "
            "optimiser. Optax adds its updates, where the rules before it subtract theirs, so the "
            "loss could rise. Put it before the optimiser, or both in one optax.chain."
        )
    if len(signs) != 1:
        raise ValueError(
            "other rules follow this Optax transformation, but it is not clear whether it gives "
            "gradients or updates, which differ in sign. Put it last in the optim.Chain, and what "
            "should follow it in an optax.chain."
        )
    return signs == {-1}


def check_takes_either_sign(optax: Transformation, types: Types) -> None:
    """Raise unless negating what it is given only negates its results, as in a clip."""
    weights = _ramps(types)

    def step(state: State, size: Array) -> tuple[State, Array]:
        given = {k: size.astype(x.dtype) * x for k, x in weights.items()}
        updates, state = optax.update(given, state, jax.device_put(weights))
        return state, jnp.concatenate([jnp.ravel(updates[k]) for k in weights])

    @jax.jit
    def trial(sizes: Array) -> Array:
        state, first = step(optax.init(weights), sizes[0])  # It may change the state's dtypes.
        return jnp.vstack([first, jax.lax.scan(step, state, sizes[1:])[1]])

    ours, theirs = np.asarray(trial(_TRIAL_SIZES)), np.asarray(trial(-_TRIAL_SIZES))
    if not np.allclose(ours, -theirs, atol=0, equal_nan=True):
        raise ValueError(
            "this Optax transformation follows an optimiser in an optim.Chain, and depends on the "
            "sign of its updates, which Optax adds but rules subtract. Put it in one optax.chain "
            "with an Optax optimiser, or before the optimiser if it is meant for gradients. To "
            "decay weights, use optim.WeightDecay."
        )


def _ramps(types: Types) -> dict[str, np.ndarray]:
    """For each Param, a small array of its rank that holds 1, 2, 3 and so on."""
    ones = {k: np.ones([min(n, 3) for n in x.shape], x.dtype) for k, x in types.items()}
    return {k: x.cumsum().reshape(x.shape) for k, x in ones.items()}
