"""Random state: the process's stream, and streams that are handles."""

import contextvars
import functools
import numbers
from contextlib import AbstractContextManager
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._jax_internals import EAGER, current_trace
from fluxlet.core.arrays import is_key
from fluxlet.core.contexts import set_to
from fluxlet.core.handles import frames
from fluxlet.core.handles.handle import Handle, copy_with
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.handles.param import Buffer
from fluxlet.core.types import ArrayLike, Contents, Operand

STREAM = "(next_key)"
"""The entry of a functional state from which `fl.next_key` draws."""

_WORDS = 4
_TEMPLATE = np.zeros(_WORDS, np.uint32)


class RandomStream(Buffer):
    """Random state for a layer or a Trainer to own, so that it is saved and moved with them.

    It is three words of seed and a count of the keys drawn. A deep copy gets a seed of its own, so
    that layers cloned from one do not drop the same units.
    """

    __slots__ = ("_copies",)

    def __init__(self) -> None:
        self._set_up(PROCESS_STREAM._array if _is_eager() else _fork(current_stream()))

    def next_key(self) -> jax.Array:
        """A key that this stream has not given before."""
        return jax.random.wrap_key_data(self._next_words(), impl="threefry2x32")

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        self._copies += 1
        return copy_with(self, branch(self.value, np.uint32(self._copies)))

    def _next_words(self) -> jax.Array:
        with LOCK:
            state, words = _draw(self.value)
            frames.write({self: state})
        return words

    def _set_up(self, array: ArrayLike) -> None:
        super()._set_up(array)
        self.full_precision, self._copies = False, 0

    def _may_resize(self) -> bool:
        return False


class _ProcessStream(RandomStream):
    """The stream of `fl.seed`. It lives on the host, so it serves programs on any device.

    Each read from outside a transform gives a new state, and so writes need not be kept.
    """

    __slots__ = ("bits",)

    def __init__(self) -> None:
        self._born, self._trace, self._lent, self._frozen = 0, EAGER, True, False
        self.bits = np.random.PCG64()

    @property
    def _array(self) -> np.ndarray:
        return self.bits.random_raw(_WORDS // 2).view(np.uint32)

    @_array.setter
    def _array(self, state: jax.Array) -> None:
        pass

    def _stored(self) -> np.ndarray:
        return _TEMPLATE

    def _store(self, array: Contents, lent: bool = True) -> None:
        pass

    def __repr__(self) -> str:
        return "The random state of fl.next_key"


PROCESS_STREAM = _ProcessStream()

_stream = contextvars.ContextVar[RandomStream]("stream", default=PROCESS_STREAM)
current_stream = _stream.get


def seed(n: int) -> None:
    """Make what follows repeatable: initial weights, new layers' masks, shuffles and `next_key`."""
    if not isinstance(n, numbers.Integral) or isinstance(n, bool):
        raise TypeError(f"A seed must be a whole number; got {n!r}.")
    if n < 0:
        raise ValueError(f"A seed must not be negative; got {n}.")
    if not _is_eager():
        raise ValueError("fl.seed has no effect inside a transform; call it before.")
    PROCESS_STREAM.bits = np.random.PCG64(int(n))


def next_key() -> jax.Array:
    """A fresh JAX key: new on every call, step, scan iteration and vmapped example.

    ```pycon
    >>> noise = fl.jit(lambda: jax.random.normal(fl.next_key()))
    >>> bool(noise() == noise())
    False

    ```
    """
    return current_stream().next_key()


def numpy_rng() -> np.random.Generator:
    """A new NumPy generator that follows `fl.seed`, for making initial weights on the host."""
    if frames.is_being_staged():
        raise ValueError(
            "Random numbers made on the host would be compiled in as constants. Build layers "
            "outside the transform; inside it, draw with fl.next_key()."
        )
    return np.random.default_rng(PROCESS_STREAM._array)


def using_stream(stream: RandomStream) -> AbstractContextManager[None]:
    """Let `next_key` draw from `stream` inside the block."""
    return set_to(_stream, stream)


def holds_numbers(handle: Handle) -> bool:
    """Whether maps, casts and counts apply to `handle`: it is not random state."""
    return not (is_key(handle) or isinstance(handle, RandomStream))


def advanced(state: jax.Array) -> jax.Array:
    """A stream's state after one draw."""
    return jnp.add(state, np.array([0, 0, 0, 1], np.uint32))


@jax.jit
def branch(state: jax.Array, index: Operand) -> jax.Array:
    """The state of a new stream, unrelated to that of `state` and to its other branches."""
    first, second = _scrambled(*state)
    return jnp.stack([*_scrambled(first, second, state[2], index), state[2], np.uint32(0)])


@jax.jit
def _draw(state: jax.Array) -> tuple[jax.Array, jax.Array]:
    return advanced(state), jnp.stack(_scrambled(*state))


def _scrambled(
    first: jax.Array, second: jax.Array, tweak: jax.Array, count: Operand
) -> tuple[jax.Array, jax.Array]:
    """A Feistel network: different counts give different, unrelated pairs.

    It takes the place of `jax.random.fold_in`, whose cipher runs as a loop of its own on CPU.
    """
    left, right = first ^ count, second
    for constant in (0x9E3779B9, 0x7F4A7C15, 0xF39CC060, 0x5CEDC834):
        left, right = right ^ avalanche(left + (tweak ^ np.uint32(constant))), left
    return left, right


def avalanche(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half the output bits."""
    steps = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
    return functools.reduce(lambda x, step: (x ^ (x >> step[0])) * np.uint32(step[1]), steps, bits)


def _fork(stream: RandomStream) -> jax.Array:
    return jnp.concatenate([stream._next_words(), stream._next_words()])


def _is_eager() -> bool:
    return frames.current_frame() is None and current_trace() is EAGER
