"""Gradients with respect to models, Params and plain arrays."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from fluxlet.core.arrays import as_array, is_array, is_floating_array, is_wide, x64_if
from fluxlet.core.handles import frames, signals
from fluxlet.core.handles.frames import Cell, Frame
from fluxlet.core.handles.handle import Handle
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.model.grads import Grads, Index, indexed_grads
from fluxlet.core.model.module import Module
from fluxlet.core.model.params import (
    Params,
    loose_arrays,
    params_among,
    trainable_visits,
    under_modules,
)
from fluxlet.core.tracing.leaks import refusing_leaks
from fluxlet.core.tracing.lookups import keeps_lookups, pulled_back_as_lookups
from fluxlet.core.tracing.packing import FLOATS, pack
from fluxlet.core.tracing.rewritten_calls import call_rewritten, pulled_back
from fluxlet.core.transforms.mode_check import UNSTATED, ModeCheck
from fluxlet.core.transforms.untrained_check import BARE_ARRAY, untrained
from fluxlet.core.types import Contents, Function
from fluxlet.tree import Layout, Tree, Visit, first_leaves, walk


def gradient(f: Function, wrt: Tree, *args: object, training: bool = UNSTATED) -> Tree:
    """The gradient of the scalar `f(wrt, *args)` with respect to `wrt`.

    If `wrt` holds Params, the result is a `Grads`: frozen Params are absent from it, and the uses
    of a tie are summed. Bare arrays beside them get no gradient, and a warning says so. Otherwise
    the result has the structure of `wrt`, with None for what is not floating. If `wrt` is
    `fl.params(...)`, then `f(*args)` is called. Layers whose mode is not pinned run in the mode
    `training`. If that is not given, a layer that trains outside `wrt` gets a warning, and stores
    no statistics unless some Param is being differentiated.

    ```pycon
    >>> model = nn.Dense(2, 1)
    >>> grads = fl.gradient(lambda model, x: model(x).sum(), model, jnp.ones((3, 2)))
    >>> grads[model.bias].tolist(), grads["weight"].tolist()
    ([3.0], [[3.0], [3.0]])
    >>> float(fl.gradient(lambda x: fl.gradient(lambda y: y**3, x), 2.0))
    12.0

    ```
    """
    return _value_and_gradient(_GradientFrame(False, training), f, wrt, args)[1]


def value_and_gradient(
    f: Function, wrt: Tree, *args: object, has_aux: bool = False, training: bool = UNSTATED
) -> tuple[Tree, Tree]:
    """`(value, gradient)`; or `((value, aux), gradient)` if `f` returns `(value, aux)`."""
    return _value_and_gradient(_GradientFrame(has_aux, training), f, wrt, args)


def reached_gradient(f: Function, wrt: Tree) -> tuple[Tree, Grads, frozenset[Cell]]:
    """`value_and_gradient(f, wrt, has_aux=True)`, and the Params that the gradient reaches."""
    frame = _ReachingFrame(has_aux=True, training=UNSTATED)
    return *_value_and_gradient(frame, f, wrt, ()), frame.reached


def backward(f: Function, wrt: Tree, *args: object) -> jax.Array:
    """Add the gradient of `f` into the `.grad` of each Param that it reaches; return its value."""
    _check_function(f)
    found = params_among(trainable_visits(wrt))
    if not found:
        raise TypeError("fl.backward needs Params to add into; for bare arrays, use fl.gradient.")
    frame = _ReachingFrame(has_aux=False, training=UNSTATED)
    value, grads = _for_params(frame, f, wrt, found, args)
    with LOCK:
        reached = [param for param in grads.params if param in frame.reached]
        frames.write({param._grad: _added(param.grad, grads[param]) for param in reached})
    return value


class _GradientFrame(Frame):
    """Reads of the Params being differentiated give the variables of the gradient."""

    def __init__(self, has_aux: bool, training: bool) -> None:
        super().__init__()
        self.has_aux, self.training = has_aux, training
        self.variables: dict[Cell, jax.Array] = {}

    def fetch(self, cell: Cell) -> Contents:
        return self.variables[cell] if cell in self.variables else super().fetch(cell)

    def differentiate(
        self, f: Callable[[list[jax.Array]], Tree], point: list[jax.Array], wrt: Tree
    ) -> tuple[Tree, list[jax.Array]]:
        """The result of `f` at `point` and its gradients. What `f` wrote is then passed on."""
        packing = None
        modes = ModeCheck(self.training, wrt, inside_training=_trains_params(self.parent))

        def evaluate(variables: list[jax.Array]) -> tuple[jax.Array, Tree]:
            nonlocal packing
            variables = self._entering(variables)
            with modes.running():
                value, aux = self._checked(call_rewritten(lambda: f(variables)))
            arrays, packing = pack(aux, made_in=self)
            return value, (arrays, list(self.written.values()))

        run = functools.partial(self.run, evaluate)
        with signals.tracing, refusing_leaks():
            value, pull_back, (arrays, written) = jax.vjp(run, point, has_aux=True)
        self.written = dict(zip(self.written, written, strict=True))
        modes.settle(self, self.variables)
        # Some of JAX's backward rules narrow their constants unless x64 is on.
        with x64_if(any(map(is_wide, (value, *point)))):
            gradients = self._pulled_back(pull_back, jnp.ones_like(value))
        frames.write(self.written)
        assert packing
        return (value, packing.unpack(arrays)) if self.has_aux else value, gradients

    def _pulled_back(self, pull_back: Function, cotangent: jax.Array) -> list[Tree]:
        wanted = list(map(keeps_lookups, self.variables))
        found = any(wanted) and pulled_back_as_lookups(pull_back, cotangent, wanted)
        gradients: list[Tree] = found or pulled_back(pull_back, cotangent)[0]
        # JAX's complex gradient is the conjugate of the direction of steepest ascent.
        return [g.conj() if is_array(g) and jnp.iscomplexobj(g) else g for g in gradients]

    def _entering(self, variables: list[jax.Array]) -> list[jax.Array]:
        return variables

    def _checked(self, result: Tree) -> tuple[jax.Array, Tree]:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self.has_aux and not is_pair:
            raise TypeError(f"With has_aux, f must return (value, aux); got {_kind(result)}.")
        value, aux = result if self.has_aux else (result, None)
        if not (is_array(value) or isinstance(value, (Handle, int, *FLOATS))):
            hint = " To return more, use fl.value_and_gradient(..., has_aux=True)." * is_pair
            raise TypeError(f"A gradient needs f to return a number; got {_kind(value)}.{hint}")
        value = as_array(float(value) if type(value) is int else value)
        if value.shape != ():
            raise ValueError(
                f"A gradient needs f to return a scalar; got the shape {value.shape}. "
                "Reduce it with .mean() or .sum()."
            )
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"A gradient needs f to return a real float; got {value.dtype}.")
        return value, aux


class _ReachingFrame(_GradientFrame):
    """Also finds the Params that the gradient reaches: by the program's form, not its values."""

    reached: frozenset[Cell] = frozenset()

    def _entering(self, variables: list[jax.Array]) -> list[jax.Array]:
        frame = weakref.proxy(self)  # Our tracers hold `backward`; a cycle would keep the model.

        def backward(_: None, gradients: list[jax.Array]) -> tuple[list[jax.Array]]:
            pairs = zip(frame.variables, gradients, strict=True)
            frame.reached = frozenset(cell for cell, g in pairs if not isinstance(g, SymbolicZero))
            return (gradients,)

        same = jax.custom_vjp(lambda arrays: arrays)
        same.defvjp(lambda arrays: ([x.value for x in arrays], None), backward, symbolic_zeros=True)
        return same(variables)


def _value_and_gradient(
    frame: _GradientFrame, f: Function, wrt: Tree, args: Sequence[object]
) -> tuple[Tree, Tree]:
    _check_function(f)
    visits = trainable_visits(wrt)
    found = params_among(visits)
    if not (found or isinstance(wrt, Params | Module)):
        return _for_arrays(frame, f, wrt, visits, args)
    # In a Module that has Params, a bare array is plainly meant as a constant.
    left_out = {v.path: BARE_ARRAY for v in loose_arrays(visits)} if found else untrained(wrt)
    if left_out:
        lines = "".join(f"\n  {path} is {why}" for path, why in left_out.items())
        warnings.warn(
            "The gradient for a model is one Grads, which covers only the Params in its tree. "
            f"These get no gradient:{lines}",
            stacklevel=3,
        )
    return _for_params(frame, f, wrt, found, args)


def _for_params(
    frame: _GradientFrame, f: Function, wrt: Tree, found: Params, args: Sequence[object]
) -> tuple[Tree, Grads]:
    live = {param: path for path, param in found.items() if param.trainable}

    def at(variables: list[jax.Array]) -> Tree:
        frame.variables = dict(zip(live, variables, strict=True))
        return f(*args) if isinstance(wrt, Params) else f(wrt, *args)

    with LOCK:
        point = [param.value for param in live]
    result, gradients = frame.differentiate(at, point, wrt)
    if live and frame.values.keys().isdisjoint(found):
        warnings.warn(
            "The loss read none of the model's Params, so nothing will train. Call the model "
            "inside the loss, and call the one that the loss is given: fl.gpu, fl.f16 and the "
            "like return a copy.",
            stacklevel=3,
        )
    return result, indexed_grads(Index(list(live.values()), list(live), wrt), gradients)


def _for_arrays(
    frame: _GradientFrame,
    f: Function,
    wrt: Tree,
    trainable: Sequence[Visit],
    args: Sequence[object],
) -> tuple[Tree, Tree]:
    inside = under_modules(trainable)
    floating = {id(v.node) for v in trainable if _is_floating(v.node) and not inside[v.index]}
    visits = walk(wrt, lambda node: isinstance(node, Module))
    leaves, layout = [visit.node for visit in first_leaves(visits)], Layout(visits)
    chosen = [place for place, leaf in enumerate(leaves) if id(leaf) in floating]
    if not chosen:
        raise TypeError(
            f"There is nothing to differentiate in {_kind(wrt)}: it holds no Param and nothing "
            "floating. Write 2.0 for 2, and convert integer arrays."
        )

    def build(rest: Sequence[Tree], values: Sequence[Tree]) -> Tree:
        replaced = dict(zip(chosen, values, strict=True))
        return layout.build([replaced.get(place, leaf) for place, leaf in enumerate(rest)])

    point = [as_array(leaves[place]) for place in chosen]
    result, gradients = frame.differentiate(lambda xs: f(build(leaves, xs), *args), point, wrt)
    return result, build([None] * len(leaves), gradients)


def _trains_params(frame: Frame | None) -> bool:
    """Whether `frame`, or one outside it, differentiates a Param."""
    while frame and not (isinstance(frame, _GradientFrame) and frame.variables):
        frame = frame.parent
    return frame is not None


def _check_function(f: object) -> None:
    if not callable(f):
        raise TypeError(
            f"A gradient needs the loss function, not its result; got {_kind(f)}. For "
            "loss(model, x, y), write fl.gradient(loss, model, x, y), and fl.backward likewise."
        )


def _is_floating(x: object) -> bool:
    return isinstance(x, FLOATS) or is_floating_array(x)


def _added(old: jax.Array | None, new: jax.Array) -> jax.Array:
    return new if old is None else old + new


def _kind(x: object) -> str:
    return "None" if x is None else f"this {type(x).__name__}"
