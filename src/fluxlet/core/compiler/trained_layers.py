"""Which layers a program runs in train mode, for a gradient around a later call to check."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from fluxlet.core.handles import frames
from fluxlet.core.model.modes import mode
from fluxlet.core.model.module import Module, automatic_mode, training_listener
from fluxlet.core.tracing.dependencies import Watch


class TrainedLayers:
    """The layers that followed the automatic mode into training while a function was traced."""

    def __init__(self) -> None:
        self._layers = weakref.WeakValueDictionary[int, Module]()
        self._places: list[int] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        training = automatic_mode.get()
        with mode(training, self._note if training else None):
            yield

    def locate(self, watch: Watch) -> None:
        """Know by their places the layers that `watch` reached, since others may take those."""
        self._places = [
            n for n, m in enumerate(watch.members) if self._layers.pop(id(m), None) is m
        ]

    def report(self, watch: Watch) -> None:
        """Tell the gradient that is running, if any, what calling the function would have."""
        if listener := training_listener.get():
            for layer in watch.members:
                if isinstance(layer, Module):
                    frames.depends_on(layer)
            for layer in (*(watch.members[n] for n in self._places), *self._layers.values()):
                listener(layer)  # type: ignore[arg-type]

    def _note(self, layer: Module) -> None:
        self._layers[id(layer)] = layer
