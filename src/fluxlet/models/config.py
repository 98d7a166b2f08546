"""Reading a model's settings, each checked by its type and against the shapes of the weights."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from fluxlet import ops
from fluxlet.models.hub import PREPROCESSOR, PROCESSOR, Files, Settings
from fluxlet.ops.activations import Activation

Choice = TypeVar("Choice")

ACTIVATIONS: dict[str, Activation] = {
    "gelu": ops.gelu_erf,
    "gelu_fast": ops.gelu_tanh,
    "gelu_new": ops.gelu_tanh,
    "gelu_python": ops.gelu_erf,
    "gelu_pytorch_tanh": ops.gelu_tanh,
    "mish": ops.mish,
    "relu": ops.relu,
    "relu6": ops.relu6,
    "sigmoid": ops.sigmoid,
    "silu": ops.silu,
    "swish": ops.silu,
    "tanh": ops.tanh,
}


class Config:
    """The `settings` in the file `path`, for a model whose stored arrays have these `shapes`.

    Each method takes a key and its default, because transformers leaves out of a file the settings
    that equal its defaults. A bad value is refused by file and key. `dropout` replaces every rate.
    """

    def __init__(
        self,
        settings: Settings,
        path: Path | str,
        shapes: Mapping[str, tuple[int, ...]] | None = None,
        dropout: float | None = None,
    ) -> None:
        self.settings, self.path = settings, path
        self.shapes, self.dropout = shapes or {}, dropout

    @classmethod
    def read(cls, files: Files, name: str) -> Self:
        """The settings in the file `name`; none if the model has no such file."""
        return cls(files.settings(name), files.folder / name)

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = f"{key}={self.settings[key]!r}" if key in self.settings else f"no {key}"
        raise ValueError(f"Expected {expected}; {self.path} has {found}.")

    def has(self, key: str) -> bool:
        """Whether `key` is there, and not null."""
        return self.settings.get(key) is not None

    def require(self, **supported: object) -> None:
        """Refuses any other value of settings that would change the results."""
        for key, value in supported.items():
            if self.settings.get(key, value) != value:
                self.refuse(key, f"{key}={value!r}, which is all that Fluxlet builds")

    def rename(self, **keys: str) -> None:
        """Moves settings that are given under an alias to their usual keys."""
        for alias in keys.keys() & self.settings.keys():
            self.settings[keys[alias]] = self.settings.pop(alias)

    def integer(self, key: str, default: int | None) -> int:
        value = self.settings.get(key, default)
        if type(value) is not int or value < 1:
            self.refuse(key, f"a positive integer {key}")
        return value

    def integers(self, key: str, default: Sequence[int]) -> tuple[int, ...]:
        values = self.settings.get(key, list(default))
        if not (isinstance(values, list) and all(type(v) is int and v > 0 for v in values or [0])):
            self.refuse(key, f"a list of positive integers as {key}")
        return tuple(values)

    def pair(self, key: str, default: int) -> tuple[int, ...]:
        """A height and a width, given as one integer or two."""
        is_list = isinstance(self.settings.get(key), list)
        sides = self.integers(key, ()) if is_list else (self.integer(key, default),) * 2
        if len(sides) != 2:
            self.refuse(key, f"one or two integers as {key}")
        return sides

    def size(self, key: str, default: int | None) -> int:
        """An integer that is the length of an axis of some array, such as a vocabulary."""
        return self.checked_size(self.integer(key, default), key)

    def checked_size(self, size: int, key: str) -> int:
        """`size`, which follows from `key`, if some array has an axis of that length."""
        if not any(size in shape for shape in self.shapes.values()):
            self.refuse(key, f"a {key} that fits the weights, of which none has an axis of {size}")
        return size

    def stored_depth(self, stack: str) -> int:
        """The number of layers whose arrays are named `stack.0...`, `stack.1...` and so on."""
        numbered = re.compile(rf"{re.escape(stack)}\.(\d+)\.")
        return len({match[1] for name in self.shapes if (match := numbered.match(name))})

    def depth(self, key: str, default: int, stack: str) -> int:
        """An integer that is the `stored_depth` of `stack`."""
        stored = self.stored_depth(stack)
        if self.integer(key, default) != stored:
            self.refuse(key, f"{key}={stored}, the number of layers in the weights")
        return stored

    def divisor(self, key: str, default: int | None, of: int) -> int:
        """An integer that divides `of`, such as a number of heads."""
        if of % self.integer(key, default):
            self.refuse(key, f"a {key} that divides {of}")
        return self.integer(key, default)

    def token(self, key: str, default: int | None, vocab: int) -> int | None:
        value = self.settings.get(key, default)
        if value is not None and (type(value) is not int or not -vocab <= value < vocab):
            self.refuse(key, f"null or a token below {vocab} as {key}")
        return value

    def number(self, key: str, default: float | None) -> float:
        value: Any = self.settings.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            self.refuse(key, f"a finite number of 0 or more as {key}")
        return float(value)

    def rate(self, key: str, default: float) -> float:
        """A probability of dropout."""
        if self.dropout is not None:
            self.settings[key] = self.dropout
        value = self.settings.get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= 1:
            self.refuse(key, f"a probability as {key}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.settings.get(key, default)
        if type(value) is not bool:
            self.refuse(key, f"true or false as {key}")
        return value

    def choice(self, key: str, default: str, choices: Mapping[str, Choice]) -> Choice:
        value = self.settings.get(key, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(key, f"one of {list(choices)} as {key}")
        return choices[value]

    def activation(self, key: str, default: str) -> Activation:
        return self.choice(key, default, ACTIVATIONS)

    def section(self, key: str) -> "Config":
        """The settings nested under `key`; none if it is absent or null."""
        if not isinstance(self.settings.get(key), dict | None):
            self.refuse(key, f"a JSON object as {key}")
        return Config(dict(self.settings.get(key) or {}), f"{key} in {self.path}", self.shapes)


def processor_config(files: Files, part: str) -> Config | None:
    """How inputs are prepared: by that `part` of a joint processor, or by a file of its own."""
    if isinstance(nested := files.settings(PROCESSOR).get(part), dict):
        return Config(nested, files.folder / PROCESSOR)
    return Config.read(files, PREPROCESSOR) if PREPROCESSOR in files.contents else None
