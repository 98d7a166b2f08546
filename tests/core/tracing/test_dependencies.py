import dataclasses
import types

import pytest

import fluxlet as fl

SCALE = 1.0


def test_globals_closures_and_settings_are_watched(monkeypatch):
    @dataclasses.dataclass
    class Config:
        shift: float = 0.0

    class Base(fl.Module):
        power = 1

        def __call__(self, x):
            return x**self.power * SCALE + self.options.offset

    model, config, factor = Base(), Config(), 1.0
    model.options = types.SimpleNamespace(offset=0.0)
    compiled = fl.jit(lambda x: model(x) * factor + config.shift)
    assert compiled(2.0) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert compiled(2.0) == 6
    factor = 10.0
    assert compiled(2.0) == 60
    config.shift = 1.0
    assert compiled(2.0) == 61
    Base.power = 2
    assert compiled(2.0) == 121
    model.options.offset = 1.0
    assert compiled(2.0) == 131
    assert "options.offset changed from 0.0 to 1.0" in compiled.reason


class Settings:
    scale = 1.0


SHARED = Settings()


class Scaled(fl.Module):
    def by_shared(self, x):
        return x * SHARED.scale


def scaled(settings, x):
    return x * settings.scale


def through_a_helper(settings):
    return lambda x: scaled(settings, x)


@pytest.mark.parametrize(
    "route",
    [
        lambda s: (scaled, s),
        lambda s: (lambda held, x: scaled(held["s"], x), {"s": s}),
        lambda s: (through_a_helper(s),),
        lambda s: (lambda x: x * getattr(s, "scale", 1.0),),
    ],
    ids=["argument", "inside an argument", "helper", "getattr"],
)
@pytest.mark.parametrize("make", [Settings, lambda: types.SimpleNamespace(scale=1.0)])
def test_a_plain_object_is_watched_wherever_it_is_handed(route, make):
    settings = make()
    f, *args = route(settings)
    compiled = fl.jit(f)
    assert compiled(*args, 3.0) == 3
    settings.scale, settings.unread = 2.0, 0
    assert compiled(*args, 3.0) == 6
    settings.unread = 1
    assert (compiled(*args, 3.0), compiled.compilations) == (6, 2)


def test_an_attribute_that_appears_later_is_seen():
    settings = types.SimpleNamespace()
    compiled = fl.jit(lambda x: x * getattr(settings, "scale", 1.0))
    assert compiled(3.0) == 3
    settings.scale = 2.0
    assert compiled(3.0) == 6


def test_any_method_of_a_model_that_is_passed_is_watched(monkeypatch):
    compiled, model = fl.jit(lambda model, x: model.by_shared(x)), Scaled()
    assert compiled(model, 3.0) == 3
    monkeypatch.setattr(SHARED, "scale", 2.0)
    assert compiled(model, 3.0) == 6
