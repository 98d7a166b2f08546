import collections
import types

import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl


class One(fl.Module):
    def __init__(self):
        self.weight = fl.Param(1.0)

    def __call__(self):
        return self.weight.value


class ByItem:
    def __init__(self, table):
        self._table = table

    def __getitem__(self, key):
        return self._table[key]


class ByAttribute:
    def __init__(self, table):
        self._table = table

    def __getattr__(self, key):
        if key not in self._table:
            raise AttributeError(key)
        return self._table[key]


class ByReflection:
    def __init__(self, table):
        self.__dict__ = table

    def __getitem__(self, key):
        return getattr(self, key)


class Factor:
    def __init__(self, table):
        self.table = table

    def __rmul__(self, x):
        return x * self.table["w"]


class Plain:
    pass


def by_item(model, cfg):
    return model() * cfg["w"]


READERS = {
    "__getitem__": (ByItem, by_item),
    "__getattr__": (ByAttribute, lambda model, cfg: model() * cfg.w),
    "__getitem__ by getattr": (ByReflection, by_item),
    "ChainMap": (lambda table: collections.ChainMap({}, table), by_item),
    "mapping proxy": (types.MappingProxyType, by_item),
    "operator": (Factor, lambda model, cfg: model() * (1 * cfg)),
}


@pytest.mark.parametrize(("wrap", "read"), READERS.values(), ids=READERS)
def test_a_setting_behind_a_container_is_watched(compiled, wrap, read):
    table = {"w": 2.0}
    cfg = wrap(table)
    run = compiled(lambda model: read(model, cfg), One())
    assert run() == 2
    table["w"] = 3.0
    assert run() == 3


@pytest.mark.parametrize("make", [Plain, types.SimpleNamespace])
@pytest.mark.parametrize("get", [lambda x, key: getattr(x, key), lambda x, key: vars(x)[key]])
def test_an_attribute_with_a_computed_name_is_named_once(compiled, make, get):
    cfg, key, factor = make(), "w", 1
    cfg.w = 2.0
    run = compiled(lambda model: model() * get(cfg, key) * factor, One())
    with pytest.warns(RuntimeWarning, match=r"(?s)Read once.*cfg is an object whose w ") as caught:
        assert run() == 2
    factor = 2
    assert (run(), len(caught)) == (4, 1)


def test_looking_up_a_function_of_a_library_by_name_is_no_cause_for_a_warning():
    cfg = types.SimpleNamespace(activation="abs", unread=0)
    assert fl.jit(lambda x: getattr(jnp, cfg.activation)(x))(-2.0) == 2


def test_a_method_that_computes_names_concerns_its_own_object_only():
    class Numbered(One):
        def __call__(self):
            return getattr(self, cfg.name) * cfg.get(key)

    class Settings:
        def get(self, key):
            return getattr(self, key)

    cfg, other = Settings(), types.SimpleNamespace(shift=0, unread=0)
    cfg.name, cfg.w, key = "weight", 2.0, "w"
    with pytest.warns(RuntimeWarning, match="cfg is an object whose w it may") as caught:
        assert fl.jit(lambda model: model() + other.shift)(Numbered()) == 2
    assert "unread" not in str(caught[0].message)


@pytest.mark.parametrize(
    ("table", "why"),
    [
        (np.ones(20_000), "a NumPy array of over 64 KiB"),
        (collections.UserList([1.0]), "a UserList"),
        (type("Rows", (ByItem,), {"__len__": lambda _: 5000})([1.0]), "a Rows of over 1024"),
    ],
    ids=["array", "library's container", "data set"],
)
def test_what_cannot_be_compared_at_each_call_is_named_once(compiled, table, why):
    factor = 1
    run = compiled(lambda model: model() * table[0] * factor, One())
    with pytest.warns(RuntimeWarning, match=f"(?s)Read once.*table is {why}") as caught:
        assert run() == 1
    factor = 2
    assert (run(), len(caught)) == (2, 1)


def test_a_large_array_that_cannot_be_edited_is_no_cause_for_a_warning():
    table = np.ones(20_000)
    table.flags.writeable = False
    assert fl.jit(lambda x: x * table[0])(2.0) == 2


def test_reloaded_code_runs(compiled):
    class Old(One):
        def __call__(self):
            return self.weight * 2

    class New(One):
        def __call__(self):
            return self.weight * 5

    def loss(model, shift=0):
        return model() + shift

    # These are the edits that IPython's autoreload makes.
    model = Old()
    run = compiled(loss, model)
    assert run() == 2
    loss.__code__ = (lambda model, shift: model() * 10 + shift).__code__
    assert run() == 20
    loss.__defaults__ = (1,)
    assert run() == 21
    Old.__call__.__wrapped__.__code__ = (lambda self: self.weight * 3).__code__
    assert run() == 31
    model.__class__ = New
    assert run() == 51


@pytest.mark.parametrize("make", [Plain, types.SimpleNamespace])
def test_an_attribute_that_only_shares_the_name_of_a_method_is_not_watched(compiled, make):
    run, traces = make(), iter(range(9))
    run.scale, run.mean, run.sum = 2.0, 0.0, 0.0

    def loss(model):
        return jnp.sum(model().mean()) * run.scale + next(traces)

    step = compiled(loss, One())
    for count in range(3):
        run.mean, run.sum = count / 2, count
        assert step() == 2


def test_a_function_held_in_an_attribute_is_watched():
    cfg = types.SimpleNamespace(activation=jnp.abs)
    step = fl.jit(lambda x: cfg.activation(x))
    assert step(-2.0) == 2
    cfg.activation = jnp.square
    assert step(-2.0) == 4
