"""Rules made of other rules, and the choosing of Params for them."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax import Array

from fluxlet.core import Param, params
from fluxlet.core.model.selection import Select, is_predicate, matching
from fluxlet.optim.rules.base import Rule, State, Step, checked_rule


@dataclass(frozen=True, init=False, repr=False)
class Chain(Rule):
    """Runs `rules` in order, each taking the last one's update as its gradient.

    ```pycon
    >>> optim.Chain(optim.AccumGrad(4), optim.ClipGlobalNorm(1.0), optim.Descent(0.5))
    Chain(AccumGrad(n=4), ClipGlobalNorm(max_norm=1.0), Descent(lr=0.5))

    ```
    """

    rules: tuple[Rule, ...]

    def __init__(self, *rules: Rule) -> None:
        checked = tuple(checked_rule(rule, "each argument of optim.Chain") for rule in rules)
        object.__setattr__(self, "rules", checked)

    def init(self, x: Array) -> State:
        return tuple(rule.init(x) for rule in self.rules)

    def apply(self, state: State, x: Array, g: Array) -> Step:
        states = []
        for rule, own in zip(self.rules, state, strict=True):
            own, g = rule.apply(own, x, g)
            states.append(own)
        return tuple(states), g

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self.rules))})"


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Groups(Rule):
    """Gives parts of a model their own rules, as `(select, rule)` pairs. The first match wins.

    `select` is a part of the model, a predicate `(path, param) -> bool`, or one or more `fnmatch`
    patterns of paths. Params that no pair selects follow `default`; without one, they are an error.

    ```pycon
    >>> model = nn.Dense(4, 2)
    >>> biases = (lambda path, param: param.ndim < 2, optim.Descent())
    >>> optim.setup(optim.Groups(biases, default=optim.Momentum()), model)
    Optimizer(
      Momentum(lr=0.01, rho=0.9) for weight
      Descent(lr=0.1) for bias
    )

    ```
    """

    groups: tuple[tuple[Select, Rule], ...]
    default: Rule | None

    def __init__(self, *groups: tuple[Select, Rule], default: Rule | None = None) -> None:
        for group in groups:
            if not isinstance(group, tuple | list) or len(group) != 2:
                raise TypeError(
                    f"Groups takes (select, rule) pairs, got a {type(group).__name__}; "
                    "give the rule for all other Params as default="
                )
            checked_rule(group[1], "the second item of a group")
        if default is not None:
            checked_rule(default, "the default of Groups")
        object.__setattr__(self, "groups", tuple(map(tuple, groups)))
        object.__setattr__(self, "default", default)

    def __repr__(self) -> str:
        pairs = [f"({_name(select)}, {rule!r})" for select, rule in self.groups]
        return f"Groups({', '.join([*pairs, f'default={self.default!r}'])})"


def _name(select: Select) -> str:
    if isinstance(select, str):
        return repr(select)
    return getattr(select, "__name__", type(select).__name__)


def simple_rules(
    rule: Rule, owned: Sequence[tuple[str, Param]], members: list[int]
) -> Iterator[tuple[Rule, list[int]]]:
    """The rules inside `rule` in running order, each with the positions in `owned` it serves."""
    if isinstance(rule, Chain):
        for inner in rule.rules:
            yield from simple_rules(inner, owned, members)
    elif isinstance(rule, Groups):
        for select, inner in rule.groups:
            chosen = selected(select, owned)
            if not chosen:
                example = f"paths here are like {owned[0][0]!r}"
                warnings.warn(f"The group for {inner!r} selects no Param; {example}.", stacklevel=6)
            yield from simple_rules(inner, owned, [i for i in members if i in chosen])
            members = [i for i in members if i not in chosen]
        if rule.default is not None:
            yield from simple_rules(rule.default, owned, members)
        elif members:
            paths = ", ".join(owned[i][0] for i in members)
            raise ValueError(f"no group selects {paths}; give Groups a default= rule")
    elif members:
        yield rule, members


def selected(select: Select, owned: Sequence[tuple[str, Param]]) -> set[int]:
    """The positions in `owned`, a list of paths and Params, that `select` picks."""
    chosen = matching(select, owned, "Param")
    if not chosen and not is_predicate(select) and params(select):
        raise ValueError(
            f"the selected {type(select).__name__} shares no Param with the optimiser; "
            "select from the model that it was set up with, not from a copy"
        )
    return chosen
