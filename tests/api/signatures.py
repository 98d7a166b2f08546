"""Lists the public names with their signatures. `make pin-api` writes the list to public.txt."""

import ast
import functools
import inspect
from pathlib import Path

import fluxlet as fl
from fluxlet.data.images.folders import ImageFolder
from fluxlet.models.pretrained import ARCHITECTURES
from fluxlet.train.inspection.table import Profile

PIN = Path(__file__).with_name("public.txt")
PRETRAINED_MEMBERS = ("__call__", "features", "labels", "preprocess", "tokenizer")


def exported(module=fl, prefix="fl"):
    """Every public object by its dotted name, those of public modules included."""
    found = {}
    for name in sorted(module.__all__):
        value = found[f"{prefix}.{name}"] = getattr(module, name)
        if inspect.ismodule(value):
            found |= exported(value, f"{prefix}.{name}")
    return found


def listing():
    lines = []
    for name, value in exported().items():
        lines.append(name + signature(value))
        if inspect.isclass(value):
            lines += [f"{name}.{key}{signature(getattr(value, key))}" for key in members(value)]
    return lines + pretrained_listing() + results_listing()


def results_listing():
    """The attributes of results whose classes are not public."""
    results = {"fl.Trainer.profile": Profile([], 0), "fl.data.image_folder": ImageFolder({}, None)}
    return [
        f"{maker}[result].{key}"
        for maker, result in results.items()
        for key in sorted(vars(result))
        if not key.startswith("_")
    ]


def pretrained_listing():
    """The classes that `fl.models.load` returns are not public, but these members are."""
    return [
        f"fl.models.load[{model_type}].{key}{signature(getattr(cls, key))}"
        for model_type, cls in sorted(ARCHITECTURES.items())
        if cls.__module__.startswith("fluxlet.")
        for key in PRETRAINED_MEMBERS
        if hasattr(cls, key)
    ]


def members(cls):
    """The names of the methods and properties of `cls`, less those that every layer inherits."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fluxlet.")]
    names = {
        name
        for base in ours
        if base is cls or base is not fl.Module
        for name, value in vars(base).items()
        if (name == "__call__" or not name.startswith("_")) and is_behaviour(value)
    }
    return sorted(names)


def is_behaviour(value):
    kinds = property | functools.cached_property | classmethod | staticmethod
    return inspect.isfunction(value) or isinstance(value, kinds)


def signature(value):
    """Without annotations, whose spelling changes with the versions of Python and JAX."""
    if not callable(value):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=spelt(parameter.default))
        for parameter in inspect.signature(value).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def spelt(default):
    """`default`, or for a function or class something that prints as its name."""
    if isinstance(default, functools.partial):
        return Name(f"partial({spelt(default.func)}, **{default.keywords})")
    if default is inspect.Parameter.empty or not hasattr(default, "__name__"):
        return default
    return Name(default.__name__)


def callers_broken_by(old, new):
    """The lines of the listing `old` that allow a call which `new` refuses, or reads otherwise."""
    now = dict(map(parsed, new))
    pairs = zip(old, map(parsed, old), strict=True)
    return [line for line, (name, was) in pairs if name not in now or not extends(now[name], was)]


def parsed(line):
    """A line's name, and its parameters as `{name: (position, takes a keyword, default)}`."""
    name, bracket, rest = line.partition("(")
    given = ast.parse(f"def f({rest if bracket else ')'}: ...").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    parameters = {
        p.arg: (i if p in ordered else None, p not in given.posonlyargs, d and ast.unparse(d))
        for i, (p, d) in enumerate(zip([*ordered, *given.kwonlyargs], defaults, strict=True))
    }
    stars = {"*": given.vararg, "**": given.kwarg}
    return name, parameters | {star: (None, False, "()") for star in stars if stars[star]}


def extends(new, old):
    def is_kept(was, now):
        return now and all(a is None or a is False or a == b for a, b in zip(was, now, strict=True))

    optional = all(default for name, (*_, default) in new.items() if name not in old)
    return optional and all(is_kept(was, new.get(name)) for name, was in old.items())


class Name(str):
    __repr__ = str.__str__


if __name__ == "__main__":
    PIN.write_text("\n".join(listing()) + "\n", encoding="utf-8")
