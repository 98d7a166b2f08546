"""The stage of `from_optax`.

Optax keeps one state for a whole tree. Here each leaf of it is a Buffer, found by its place in that
state, and the leaves that are about one Param make up its slot. So Optax can be run on just the
Params that have a gradient, and the others keep their state, or have none yet.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.tree_util import KeyPath, keystr

from fluxlet.core import Buffer, Param, as_array, assign
from fluxlet.core.arrays import is_key, is_wide, x64_if
from fluxlet.ops.kernels.distinct_rows import whole
from fluxlet.optim.engine.flow import Flow
from fluxlet.optim.engine.optax_signs import check_takes_either_sign, gives_updates, signs_of_slopes
from fluxlet.optim.engine.stage import Stage
from fluxlet.optim.engine.state import Slot, empty, place_beside, sharding_beside, working_dtype
from fluxlet.optim.engine.tables import entry
from fluxlet.optim.rules.base import State
from fluxlet.optim.rules.clip_decay_accumulate import (
    AccumGrad,
    ClipGlobalNorm,
    ClipGrad,
    ClipNorm,
    SignDecay,
    WeightDecay,
)
from fluxlet.optim.rules.optax import FromOptax
from fluxlet.tree import Tree

Leaves = dict[str, Any]
"""The arrays of a state, each under its place in it, such as `0/mu/weight`."""

_KEEP_GRADIENTS = (AccumGrad, ClipGlobalNorm, ClipGrad, ClipNorm, SignDecay, WeightDecay)


class OptaxStage(Stage):
    """The `earlier` stages come before it for some of its Params, and none follows if `last`."""

    is_built_in = False

    def __init__(
        self,
        rule: FromOptax,
        members: Sequence[int],
        owned: Sequence[tuple[str, Param]],
        earlier: Sequence[Stage],
        last: bool,
    ) -> None:
        super().__init__(rule, members, [owned[i][1] for i in members])
        self.optax, self.params = rule.transformation, dict(owned[i] for i in members)
        types = {k: ShapeDtypeStruct(p.shape, working_dtype(p)) for k, p in self.params.items()}
        with self._calling_optax():
            state = jax.eval_shape(self.optax.init, types)
            leaves = jax.eval_shape(_leaves, state)
            jax.eval_shape(self._update_of_optax, types, state, types)
            is_whole = last and all(isinstance(stage.rule, _KEEP_GRADIENTS) for stage in earlier)
            signs = {-1} if is_whole else signs_of_slopes(self.optax, types)
        self.negates = gives_updates(signs, last)
        if not self.negates and any(map(_may_give_updates, earlier)):
            with self._in_precision():
                check_takes_either_sign(self.optax, types)
        owners = _owners(state, self.params.keys())
        own: dict[str | None, Leaves] = {path: {} for path in (None, *self.params)}
        for place, leaf in leaves.items():
            own[owners.get(place)][place] = leaf
        self.shared = _Share(owned[members[0]][1], own[None])
        self.shares = {path: _Share(param, own[path]) for path, param in self.params.items()}
        self.slots = list(self.shares.values())
        self._fill([self.shared, *self._waiting()])

    def prepare(self) -> None:
        self._fill(self._waiting())
        super().prepare()

    def tables(self) -> dict[str, Buffer]:
        shared = self.shared.by_place.items()
        return super().tables() | {f"optax/{place}": buffer for place, buffer in shared}

    def options(self) -> dict[str, bool | str]:
        kept = (place.removesuffix(k) for k, own in self.shares.items() for place in own.places)
        return {"state": " ".join(dict.fromkeys(kept))}

    def _run(self, flow: Flow, table: Array, *other_tables: Array) -> None:
        flow.settle(self.members)
        paths = list(self.params)
        present = {paths[row]: i for row, i in self._present(flow)}
        if not present:
            return
        live = {path: entry(flow.live, i) for path, i in present.items()}
        weights = {path: flow.weights[i] for path, i in present.items()}
        gradients = {
            path: jnp.where(live[path], whole(flow.updates[i], weights[path]), 0)
            for path, i in present.items()
        }
        with self._calling_optax():
            updates, state = self._update_of_optax(gradients, self._state(weights), weights)
        leaves = _leaves(state)
        self.shared.write_if(jnp.stack(list(live.values())).any(), leaves)
        for path, i in present.items():
            self.shares[path].write_if(live[path], leaves)
            update = jnp.asarray(updates[path], weights[path].dtype)
            flow.pass_on(i, -update if self.negates else update)

    def _update_of_optax(self, gradients: Tree, state: State, weights: Tree) -> tuple[Tree, State]:
        try:
            return self.optax.update(gradients, state, weights)
        except TypeError as error:
            if "missing" not in str(error) or "argument" not in str(error):
                raise
            raise TypeError(
                f"this Optax optimiser needs more than gradients and weights ({error}), and a rule "
                "gets nothing else. For L-BFGS, pass linesearch=None; to use the loss, write a "
                "step of your own with fl.functional."
            ) from error

    def _state(self, weights: Mapping[str, Array]) -> State:
        """Optax's state for these of the Params."""
        kept = dict(self.shared.by_place)
        for path in weights:
            kept |= self.shares[path].by_place

        def read(place: KeyPath, like: Any) -> Array:
            buffer = kept.get(_name(place))
            if buffer is None or buffer.shape != _numbers(like).shape:
                raise ValueError(
                    "this Optax optimiser mixes the state of its Params, as optax.flatten does, so "
                    "all of them must train in every step; give the others a rule of their own, "
                    "with optim.Groups"
                )
            if is_key(like):
                return jax.random.wrap_key_data(as_array(buffer), impl=jax.random.key_impl(like))
            return as_array(buffer)

        return jax.tree.map_with_path(read, self.optax.init(weights))  # XLA drops its arrays.

    def _waiting(self) -> list["_Share"]:
        return [own for own in self.shares.values() if own.param.trainable and not own.in_use]

    def _fill(self, shares: Sequence["_Share"]) -> None:
        places = {
            place: sharding_beside(own.param, whole=shape != own.param.shape)
            for own in shares
            for place, shape in zip(own.places, own.shapes, strict=True)
        }
        if not places:
            return

        # Naming a lone device would pin the state to it, and after a step the Params too.
        spread = {place: to if len(to.device_set) > 1 else None for place, to in places.items()}

        # So that no state is made for the other Params, and no device holds all of it.
        @functools.partial(jax.jit, out_shardings=spread)
        def initial(arrays: dict[str, Array]) -> Leaves:
            weights = {k: x.astype(working_dtype(x)) for k, x in arrays.items()}  # type: ignore[arg-type]
            leaves = _leaves(self.optax.init(weights))
            return {place: jnp.copy(leaves[place]) for place in places}

        with self._calling_optax():
            leaves = initial({path: param.detach() for path, param in self.params.items()})
        for own in shares:
            own.fill(leaves)

    def _in_precision(self) -> contextlib.AbstractContextManager:
        return x64_if(any(map(is_wide, self.params.values())))

    @contextlib.contextmanager
    def _calling_optax(self) -> Iterator[None]:
        try:
            with self._in_precision():
                yield
        except (AttributeError, KeyError, ValueError) as error:
            error.add_note(
                f"Optax gets a flat dict of arrays, under paths like {next(iter(self.params))!r}, "
                "without any Param that is frozen or has no gradient. Write masks and labels as "
                "functions of that dict, or use optim.Groups."
            )
            raise


class _Share(Slot):
    """Some leaves of Optax's state. They are empty until the stage fills them."""

    def __init__(self, param: Param, types: Leaves) -> None:
        self.param, self.places = param, list(types)
        self.shapes = [leaf.shape for leaf in types.values()]
        self.buffers = [Buffer(empty(leaf.dtype)) for leaf in types.values()]

    @property
    def by_place(self) -> dict[str, Buffer]:
        return dict(zip(self.places, self.buffers, strict=True))

    def prepare(self) -> None:
        for buffer in self.buffers:
            place_beside(buffer, self.param)

    def reset(self) -> None:
        for buffer in self.buffers:  # An empty array cannot be split like the Param.
            place_beside(buffer, self.param, whole=True)
        assign({buffer: empty(buffer.dtype) for buffer in self.buffers})

    def fill(self, leaves: Leaves) -> None:
        self.prepare()  # An array goes to its Buffer's devices, and cannot leave other processes'.
        assign({buffer: leaves.pop(place) for place, buffer in self.by_place.items()}, owned=True)
        self.prepare()

    def write_if(self, live: Array, leaves: Leaves) -> None:
        for place, buffer in self.by_place.items():
            if place in leaves:
                buffer.set_value(jnp.where(live, leaves[place].astype(buffer.dtype), buffer.value))


def _may_give_updates(stage: Stage) -> bool:
    if isinstance(stage, OptaxStage):
        return stage.negates
    return not isinstance(stage.rule, _KEEP_GRADIENTS)


def _name(place: KeyPath) -> str:
    return keystr(place, simple=True, separator="/")


def _numbers(leaf: Any) -> Array:
    return jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf)


def _leaves(state: State) -> Leaves:
    return {_name(place): _numbers(leaf) for place, leaf in jax.tree.leaves_with_path(state)}


def _owners(state: State, paths: Collection[str]) -> dict[str, str]:
    """For each place in `state` that is about one Param, its path."""

    def is_by_param(node: State) -> bool:
        if not isinstance(node, dict) or node.keys() != paths:
            return False
        # The labels of optax.multi_transform may be spelt like the paths.
        return not any(map(is_by_param, jax.tree.leaves([*node.values()], is_by_param)))

    return {
        _name((*outer, *inner)): inner[0].key
        for outer, node in jax.tree.leaves_with_path(state, is_by_param)
        if is_by_param(node)
        for inner, _ in jax.tree.leaves_with_path(node)
    }
