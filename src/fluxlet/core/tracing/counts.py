"""Which means a traced function's results are made from, and how many things each averages.

A loss marks its mean with a primitive that does nothing. The marks are then found in the jaxpr, so
a mean keeps its count when it is scaled, added to, or taken inside a loop or another transform.
"""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive, Var, primitives
from jax.interpreters import ad, batching, mlir

from fluxlet._jax_internals import AnyJaxpr, bodies_of, evaluate_part, open_jaxpr, scan_inputs
from fluxlet.core.contexts import set_to
from fluxlet.core.handles.frames import is_being_staged
from fluxlet.core.rewriting.graph import Value
from fluxlet.core.tracing.staging import Outputs, stage
from fluxlet.core.types import Contents, Operand
from fluxlet.tree import Tree


class Count(NamedTuple):
    """What one mean was taken over."""

    amount: Array | None
    """The labels' total weight; None for a mean that has no labels to ignore.

    It has an axis for each loop or `vmap` along which it varies, and is NaN if it cannot be found.
    """
    size: int
    """What `amount` is when no label is ignored or weighted."""


def marked_mean(mean: Array, weights: Array | None = None) -> Array:
    """`mean`, marked as the mean over labels of these `weights`, or else as a plain one."""
    if weights is None:
        return _mean_p.bind(mean, size=0)
    # A NaN is in the mean too, and must not hide it.
    amount = jnp.nan_to_num(jax.lax.stop_gradient(weights).sum().astype(jnp.float32), nan=1)
    return _mean_p.bind(mean, amount, size=weights.size)


Counted = tuple[dict[str, Array], Tree]
"""Values by name, whose counts are wanted, and any other results."""


def call_counting(f: Callable[[], Counted]) -> tuple[Counted, dict[str, list[Count]]]:
    """`f()`, and for each of its named values the counts of the means that it is made from."""
    if not is_being_staged():
        return _call_eagerly(f)
    staged = stage(lambda _: f(), [])
    jaxpr, names = staged.pure.jaxpr, staged.packing.unpack(staged.pure.result_types)[0]
    found = {name: _search(jaxpr, [place])[0] for place, name in enumerate(names)}
    needed = [value for recipes in found.values() for r in recipes for value in r.inputs]
    arrays: list[Array] = []

    def run(arguments: Sequence[Operand], values: Sequence[Contents]) -> Outputs:
        outputs, arrays[:] = staged.pure.evaluate(arguments, values, also=needed)
        return outputs

    result, supply = staged.run(run, []), iter(arrays)
    return result, {
        name: [Count(r.amount(*[next(supply) for _ in r.inputs]), r.size) for r in recipes]
        for name, recipes in found.items()
    }


def _call_eagerly(f: Callable[[], Counted]) -> tuple[Counted, dict[str, list[Count]]]:
    """Under `jax.disable_jit` there is no jaxpr: a value is one mean, or may come from any."""
    seen: list[tuple[Array, Count]] = []
    with set_to(_seen, seen):
        result = f()
    return result, {
        name: [count for mean, count in seen if mean is value] or [count for _, count in seen]
        for name, value in result[0].items()
    }


class _Recipe(NamedTuple):
    """How to compute a Count from some values of a jaxpr."""

    inputs: Sequence[Value]
    amount: Callable[..., Array | None]
    size: int


_PLAIN = _Recipe([], lambda: None, 0)
_UNKNOWN = _Recipe([], lambda: jnp.float32(jnp.nan), 0)

# Each has one body, which takes the equation's operands.
_CALLS = {
    primitives.closed_call_p,
    primitives.custom_jvp_call_p,
    primitives.custom_vjp_call_p,
    primitives.jit_p,
    primitives.remat_p,
}


def _search(jaxpr: AnyJaxpr, outputs: Iterable[int]) -> tuple[list[_Recipe], set[int]]:
    """The means behind these outputs, and the inputs that reach them through no mean."""
    body, found = open_jaxpr(jaxpr), []
    live = _variables(body.outvars[place] for place in outputs)
    for equation in reversed(body.eqns):
        if used := {place for place, value in enumerate(equation.outvars) if value in live}:
            recipes, operands = _behind(equation, used)
            found += recipes
            live |= _variables(operands)
    return found, {place for place, value in enumerate(body.invars) if value in live}


def _behind(equation: JaxprEqn, used: set[int]) -> tuple[list[_Recipe], Sequence[Value]]:
    """`_search` for the `used` outputs of one equation."""
    primitive, operands, bodies = equation.primitive, equation.invars, bodies_of(equation)
    if primitive is _mean_p:
        counted = _Recipe(operands[1:], jnp.asarray, equation.params["size"])
        return [counted if counted.inputs else _PLAIN], []
    if primitive is primitives.scan_p:
        return _in_scan(equation, used)
    if primitive in _CALLS:
        return _in_call(bodies[0], operands, used)
    if primitive is primitives.cond_p:
        recipes, inputs = zip(*(_in_call(b, operands[1:], used) for b in bodies), strict=True)
        return [r for part in recipes for r in part], [v for part in inputs for v in part]
    inside = [r for b in bodies for r in _search(b, range(len(open_jaxpr(b).outvars)))[0]]
    return [r if r is _PLAIN else _UNKNOWN for r in inside], operands


def _in_call(
    body: AnyJaxpr, operands: Sequence[Value], used: set[int]
) -> tuple[list[_Recipe], list[Value]]:
    recipes, reached = _search(body, used)
    return [_outside(r, body, operands)[0] for r in recipes], [operands[i] for i in reached]


def _in_scan(equation: JaxprEqn, used: set[int]) -> tuple[list[_Recipe], list[Value]]:
    (body,), (carry, xs) = bodies_of(equation), scan_inputs(equation)
    recipes, reached = _search(body, used)
    if earlier := {carry.index(place) for place in reached if place in carry} - used:
        return _in_scan(equation, used | earlier)

    def repeated(inner: _Recipe) -> _Recipe:
        recipe, places = _outside(inner, body, equation.invars)
        if any(place in carry for place in places):
            return _UNKNOWN
        if not any(place in xs for place in places):
            return recipe
        axes = tuple(0 if place in xs else None for place in places)
        return recipe._replace(amount=jax.vmap(recipe.amount, axes))

    return list(map(repeated, recipes)), [equation.invars[place] for place in reached]


def _outside(
    recipe: _Recipe, body: AnyJaxpr, operands: Sequence[Value]
) -> tuple[_Recipe, list[int]]:
    """`recipe` for the caller of `body`, and the places of the operands that it needs.

    It repeats the few equations that make the count, so that the call stays as it is.
    """
    if not recipe.inputs:
        return recipe, []
    jaxpr, live, equations = open_jaxpr(body), _variables(recipe.inputs), []
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(equation.outvars):
            equations.append(equation)
            live |= _variables(equation.invars)
    inputs = {place: value for place, value in enumerate(jaxpr.invars) if value in live}

    def amount(*arrays: Array) -> Array | None:
        known = dict(zip(inputs.values(), arrays, strict=True))
        return recipe.amount(*evaluate_part(body, equations[::-1], known, recipe.inputs))

    return _Recipe([operands[place] for place in inputs], amount, recipe.size), list(inputs)


def _variables(values: Iterable[Value]) -> set[Var]:
    return {value for value in values if isinstance(value, Var)}


def _run(mean: Array, amount: Array | None = None, *, size: int) -> Array:
    if (seen := _seen.get()) is not None:
        seen.append((mean, Count(amount, size)))
    return mean


def _batch(arrays: Sequence[Array], axes: Sequence[Any], **params: int) -> tuple[Array, Any]:
    pairs = zip(arrays[1:], axes[1:], strict=True)
    amounts = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    return _mean_p.bind(arrays[0], *amounts, **params), axes[0]


_seen = contextvars.ContextVar[list[tuple[Array, Count]] | None]("seen", default=None)

_mean_p = Primitive("fluxlet_mean")
_mean_p.def_impl(_run)
_mean_p.def_abstract_eval(lambda mean, *_, size: mean)
mlir.register_lowering(_mean_p, lambda context, mean, *_, size: [mean])
ad.primitive_jvps[_mean_p] = lambda x, dx, size: (_mean_p.bind(*x, size=size), dx[0])
ad.primitive_transposes[_mean_p] = lambda dy, _, *amount, size: [dy, *[None] * len(amount)]
batching.primitive_batchers[_mean_p] = _batch
