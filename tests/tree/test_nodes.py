import collections
import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pytest

import fluxlet as fl


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    left: object
    right: object


class Holder(fl.Module):
    def __init__(self, left, right):
        self.left, self.right = left, right


@fl.register
class Foreign:
    __slots__ = ("left", "right")

    def __init__(self, left, right):
        self.left, self.right = left, right


@jax.tree_util.register_pytree_node_class
class Pytree:
    def __init__(self, left, right):
        self.left, self.right = left, right

    def tree_flatten(self):
        return (self.left, self.right), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Listing(list):
    pass


CONTAINERS = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "dict": lambda a, b: {"z": a, "a": b},
    "ordered dict": lambda a, b: collections.OrderedDict(z=a, a=b),
    "default dict": lambda a, b: collections.defaultdict(list, z=a, a=b),
    "user dict": lambda a, b: collections.UserDict(z=a, a=b),
    "deque": lambda a, b: collections.deque([a, b], maxlen=2),
    "list subclass": lambda a, b: Listing([a, b]),
    "named tuple": Pair,
    "dataclass": Frozen,
    "module": Holder,
    "registered": Foreign,
    "pytree": Pytree,
}
containers = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)


def children_of(node):
    children = fl.functor(node)[0]
    return list(children.values() if isinstance(children, dict) else children)


@containers
def test_a_node_is_rebuilt_from_its_children(make):
    node = make(1.0, "two")
    children, rebuild = fl.functor(node)
    again = rebuild(children)
    assert not fl.isleaf(node)
    assert type(again) is type(node)
    assert children_of(again) == [1.0, "two"]


@containers
@pytest.mark.parametrize("wrap", [lambda a: a, fl.Param, lambda a: [a], lambda a: Holder(a, 1)])
def test_what_is_reached_twice_is_mapped_once_and_stays_one(make, wrap):
    shared, calls = wrap(np.ones(2)), []
    left, right = children_of(fl.fmap(lambda a: calls.append(a) or a + 1, make(shared, shared)))
    assert left is right
    assert left is not shared
    assert len(calls) == 1


@containers
def test_equal_values_are_not_a_tie(make):
    array = jax.numpy.ones(2)
    left, right = children_of(fl.fmap(lambda a: a, make(fl.Param(array), fl.Param(array))))
    assert left is not right


@pytest.mark.parametrize("leaf", [1, "text", None, range(3), len, np.ones(2), {1}, object()])
def test_leaves_have_no_children(leaf):
    children, rebuild = fl.functor(leaf)
    assert fl.isleaf(leaf)
    assert (children, fl.trainable(leaf)) == ((), ())
    assert rebuild(children) is leaf


def test_rebuild_refuses_other_children():
    with pytest.raises(ValueError, match="needs"):
        fl.functor(Holder(1, 2))[1]({"left": 1, "middle": 2})


def test_a_container_keeps_its_settings():
    mapped = fl.fmap(abs, collections.defaultdict(list, a=np.ones(1)))
    assert mapped["new"] == []


def test_register_limits_the_children_and_what_trains():
    @fl.register(fields=["a", "b"], trainable=["a"])
    class Thing:
        def __init__(self):
            self.a, self.b, self.other = fl.Param(1.0), fl.Param(2.0), np.ones(1)

    thing = Thing()
    doubled = fl.fmap(lambda a: 2 * a, thing)
    assert (float(doubled.a), float(doubled.b)) == (2, 4)
    assert doubled.other is thing.other
    assert fl.trainable(thing) == {"a": thing.a}
    assert list(fl.state(thing)) == ["a", "b"]


def test_registering_a_named_tuple_keeps_its_items_as_children():
    kind = fl.register(collections.namedtuple("Two", "a b"), trainable=["b"])
    two = kind(fl.Param(1.0), fl.Param(2.0))
    assert (list(fl.state(two)), fl.params(two).paths) == (["a", "b"], ("b",))


def test_misspelt_names_are_refused():
    class Typo(fl.Module):
        def trainable(self):
            return ["wieght"]

    with pytest.raises(ValueError, match="wieght"):
        fl.params(Typo())
    with pytest.raises(ValueError, match="'c'"):
        fl.register(type("Thing", (), {}), fields=["a"], trainable=["c"])
    with pytest.raises(TypeError, match="takes a class"):
        fl.register(object())
