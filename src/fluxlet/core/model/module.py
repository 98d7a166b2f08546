"""The base class of layers and models."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

from fluxlet.core.arrays import is_array
from fluxlet.core.handles import frames
from fluxlet.core.handles.handle import Handle
from fluxlet.core.model.error_paths import blame
from fluxlet.core.model.layer_scopes import call_under_path, layer_paths
from fluxlet.core.model.printing import Printed
from fluxlet.core.types import Function
from fluxlet.tree import Tree, walk
from fluxlet.tree.nodes import register_splitter, split_object
from fluxlet.tree.traversal import by_path

automatic_mode = contextvars.ContextVar("training", default=False)

TrainingListener = Callable[["Module"], None]
training_listener = contextvars.ContextVar[TrainingListener | None]("listener", default=None)
"""Is told of each layer that is in train mode by default, without a pin or `training=True`."""

Observer = Callable[[Tree, Function, tuple[object, ...], dict[str, object]], Tree]
observer = contextvars.ContextVar[Observer | None]("observer", default=None)
"""While it is set, every call of a Module or of a container's slot goes through it."""

_FROM_PYTORCH = {
    "parameters": "fl.params(model)",
    "named_parameters": "fl.params(model).items()",
    "state_dict": "fl.state(model)",
    "load_state_dict": "fl.load_state(model, mapping), or fl.load_torch for PyTorch's",
    "train": "fl.trainmode(model); without it, a model is in train mode inside a gradient",
    "eval": "fl.testmode(model); without it, a model is in test mode outside a gradient",
    "to": "fl.to_device(model, device), or fl.f16 and the like",
    "cuda": "fl.gpu(model)",
    "requires_grad_": "fl.freeze(model) or fl.unfreeze(model)",
    "register_buffer": "an attribute that holds an fl.Buffer(array)",
}


class Module(Printed):
    """A layer or a model: write `__init__` and `__call__`. Its attributes are its children.

    ```pycon
    >>> class Affine(fl.Module):
    ...     def __init__(self, size):
    ...         self.scale = fl.Param(np.ones(size))
    ...         self.shift = fl.Param(np.zeros(size))
    ...     def __call__(self, x):
    ...         return x * self.scale + self.shift
    >>> fl.params(Affine(3)).paths
    ('scale', 'shift')

    ```
    """

    _pinned: bool | None = None
    _unsized = False

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    else:

        def __getattr__(self, name: str) -> object:
            try:
                return object.__getattribute__(self, name)
            except AttributeError as error:
                if error.name == name and name in _FROM_PYTORCH:
                    error.args = (f"{error}. Use {_FROM_PYTORCH[name]}.",)
                raise

        def __setattr__(self, name: str, value: object) -> None:
            old = vars(self).get(name)
            if isinstance(old, Handle) and is_array(value):
                raise TypeError(
                    f"{type(self).__name__}.{name} is {old!r}, and a bare array in its place would "
                    f"be neither trained nor saved. Write .{name}.set_value(array), or assign a "
                    "new fl.Param or fl.Buffer."
                )
            frames.depends_on(self)
            super().__setattr__(name, value)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls):
            cls.__call__ = supervised(vars(cls)["__call__"])  # type: ignore[method-assign]
        elif isinstance(vars(cls).get("forward"), FunctionType) and "__call__" not in dir(cls):
            cls.__call__ = _refuse_forward  # type: ignore[method-assign]

    @property
    def training(self) -> bool:
        """The mode in force: as pinned, or else true inside a gradient computation."""
        frames.depends_on(self)
        if self._pinned is not None:
            return self._pinned
        if listener := training_listener.get():
            listener(self)
        return automatic_mode.get()

    @training.setter
    def training(self, value: object) -> None:
        raise AttributeError("To set the mode, use fl.trainmode(model) or fl.testmode(model).")

    def trainable(self) -> Iterable[str] | None:
        """Override this to return the names of the attributes that may train. None means all."""
        return None

    @property
    def __jax_array__(self) -> NoReturn:
        # JAX asks for this when it is given a Module, and would reword a TypeError.
        raise ValueError(
            f"This {type(self).__name__} is not an array, and JAX cannot see inside it. Use "
            "fl.jit, fl.gradient, fl.vmap, fl.scan, fl.cond or fl.remat in place of JAX's own; or "
            "get plain arrays from fl.functional(model)."
        )

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name != "__jax_array__"]

    def _mode_text(self) -> str | None:
        return None if self._pinned is None else "train mode" if self._pinned else "test mode"

    def _size_from(self, *args: Any, **kwargs: Any) -> None:
        """Hook for a layer that uses `defer_sizing`: make weights that suit these arguments."""
        raise NotImplementedError

    def _head_and_new_paths(self) -> tuple[Iterable[str], Iterable[str]]:
        """Hook for a pretrained model: the paths of its head, and of its untrained layers."""
        return (), ()


def modules(tree: Tree) -> dict[str, Module]:
    """The Modules of `tree` by path, parents first. The root's path is the empty string."""
    return by_path(visit for visit in walk(tree) if visit.first and isinstance(visit.node, Module))


def is_reference(x: object) -> bool:
    """Whether transforms pass `x` as itself, rather than taking it apart."""
    return isinstance(x, Module | Handle)


@contextmanager
def restored_on_error(layers: Iterable[Module]) -> Iterator[None]:
    """If the block raises, give `layers` back the attributes that they have now."""
    saved = [(layer, vars(layer).copy()) for layer in layers]
    try:
        yield
    except BaseException:
        for layer, original in saved:
            restore_attributes(layer, original)
        raise


def restore_attributes(layer: Module, original: dict[str, object]) -> None:
    attributes = vars(layer)
    if list(attributes)[: len(original)] != list(original):
        attributes.clear()  # Their order is that of the layer's children.
    attributes.update(original)
    for name in attributes.keys() - original.keys():
        del attributes[name]


def defer_sizing(layer: Module) -> None:
    """Leave the weights of `layer` for `fl.autosize` to make, through its `_size_from` hook."""
    layer._unsized = True


def is_unsized(x: object) -> bool:
    """Whether `x` is a Module whose weights wait for `fl.autosize`."""
    return isinstance(x, Module) and x._unsized


def size_from(layer: Module, /, *args: object, **kwargs: object) -> None:
    """Make the weights that `layer` deferred, to suit these arguments of its `__call__`."""
    layer._size_from(*args, **kwargs)
    vars(layer).pop("_unsized", None)


def head_and_new_paths(layer: Module) -> tuple[Iterable[str], Iterable[str]]:
    """The paths under `layer` of a pretrained model's head, and of what was not pretrained."""
    return layer._head_and_new_paths()


def unsized_error(subject: str) -> ValueError:
    return ValueError(
        f"{subject} has an input size written as `...`; call fl.autosize(model, input_shape) first."
    )


def _refuse_forward(self: Module, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError(f"{type(self).__name__} is not callable: rename its `forward` to `__call__`.")


def _trainable_names(module: Module) -> Iterable[str] | None:
    if not callable(module.trainable):
        raise TypeError(
            f"{type(module).__name__}.trainable must be a method that returns attribute names; "
            "to stop a layer from training, use fl.freeze."
        )
    return module.trainable()


def supervised(call: Function) -> Function:
    """A method that counts as a call of its Module: it is watched, and its errors get a path."""

    @functools.wraps(call)
    def supervised_call(self: Module, /, *args: object, **kwargs: object) -> Tree:
        frames.depends_on(self)
        try:
            if observe := observer.get():
                return observe(self, call, args, kwargs)
            if self._unsized:
                raise unsized_error("This layer")
            if layer_paths.get() is None:
                return call(self, *args, **kwargs)
            return call_under_path(self, functools.partial(call, self, *args, **kwargs))
        except Exception as error:
            blame(error, self)
            raise

    return supervised_call


def call_plainly(
    layer: Tree, call: Function, args: tuple[object, ...], kwargs: dict[str, object]
) -> Tree:
    """The observer that does only what happens without one."""
    if is_unsized(layer):
        raise unsized_error("This layer")
    if layer_paths.get() is None or not isinstance(layer, Module):
        return call(layer, *args, **kwargs)
    return call_under_path(layer, functools.partial(call, layer, *args, **kwargs))


register_splitter(
    Module, functools.partial(split_object, hidden=("_pinned", "_unsized")), _trainable_names
)
