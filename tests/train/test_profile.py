import math
import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops, optim
from fluxlet.ops.kernels.cpu import library
from fluxlet.train.inspection import profile as measuring
from fluxlet.train.inspection import timeline
from fluxlet.train.inspection.hlo import Hlo
from fluxlet.train.inspection.timeline import IDLE, Span
from tests.train.toys import mse

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, Y = np.random.default_rng(0).standard_normal((2, 8, 4)).astype(np.float32)

TEXT = """HloModule jit_step, is_scheduled=true

%body (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0), metadata={op_name="argument"}
  ROOT %tanh.1 = f32[4]{0} tanh(%p), metadata={op_name="jit(step)/while/body/tanh"}
}

ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0), metadata={op_name="x"}
  %copy = f32[4]{0} copy(%x)
  %loop = (f32[4], /*index=1*/s32[]) while(%copy), body=%body, metadata={op_name="jit(step)/while"}
  ROOT %sum = f32[4]{0} all-reduce-start(%loop), metadata={op_name="jit(step)/add"}
}
"""


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS_A_ROUND", 0)
    monkeypatch.setattr(measuring, "_ROUNDS", 2)


class Repeated(fl.Module):
    def __init__(self):
        self.body = nn.Dense(4, 4, ops.tanh)

    def __call__(self, x):
        return fl.scan(lambda x, _: (self.body(x), None), x, length=3)[0]


def test_each_layer_gets_its_passes_and_kernels_and_nothing_trains():
    model = nn.Chain(
        fl.freeze(nn.Dense(4, 4)),
        nn.BatchNorm(4),
        nn.Dropout(0.5),
        Repeated(),
        fl.remat(nn.Dense(4, 4)),
        ops.identity,
    )
    trainer = fl.Trainer(model, mse, optim.Adam())
    before, draws = pickle.dumps(trainer), []
    fl.seed(1)
    profile = trainer.profile(X, Y)
    for _ in range(2):
        draws.append(jax.random.key_data(fl.next_key()).tolist())
        fl.seed(1)
    assert (pickle.dumps(trainer), trainer.compilations, draws[0]) == (before, 0, draws[1])

    rows = {row.path: row for row in profile._rows}
    assert list(rows)[1:4] == ["layers.0", "layers.1", "layers.2"]
    assert (rows["layers.0"].forward is None, rows["layers.0"].backward is None) == (False, True)
    for path in ("layers.1", "layers.3.body", "layers.4.function"):
        assert None not in (rows[path].forward, rows[path].backward)
    assert "fused with a neighbour" in profile.kernels["layers.5"]
    if library.status().isa and jax.default_backend() == "cpu":
        assert profile.kernels["layers.0"] == "dense in the CPU library"
        assert "dense_grad_weight" in profile.kernels["layers.3.body"]
        assert "adam_update" in profile.kernels["(optimiser)"]
    assert {"(loss)", "(optimiser)", "(dispatch)"} < profile.seconds.keys()
    assert all(math.isfinite(seconds) and seconds >= 0 for seconds in profile.seconds.values())
    assert all(f"\n{path} " in str(profile) for path in rows if "layers" in path)


def test_sharded_in_float64_with_text_a_teacher_and_an_odd_name():
    name, teacher = "<b>/jvp(", fl.f64(nn.Chain(nn.Dense(4, 4)))

    def loss(model, x, _names):
        return ops.mean_pool((model[name](x) - teacher(x))[..., None], 4).mean()

    model = {name: fl.f64(nn.Dense(4, 4))}
    trainer = fl.Trainer(model, loss, optim.Descent(), devices=jax.devices("cpu")[:2])
    profile = trainer.profile(X.astype(np.float64), ["text"] * 8)
    assert {name, "(another Chain)", "(communication)"} < profile.seconds.keys()
    assert "declined, because it does not compute in float64" in profile.kernels[name]
    assert "mean_pool in XLA" in profile.kernels["(loss)"]
    assert "pool" not in profile.kernels["(optimiser)"]
    assert "&lt;b&gt;" in profile._repr_html_()
    assert "<b>" not in profile._repr_html_()


def test_overlapping_instructions_share_their_time():
    spans = [Span(0, 4, "a"), Span(2, 6, "b"), Span(7, 8, "a")]
    assert timeline.shared(spans, waits_count=False) == {"a": 4, "b": 3, IDLE: 1}
    assert timeline.shared(spans, waits_count=True) == {"a": 5, "b": 3}


def test_an_instruction_that_is_noted_late_takes_no_time_from_others():
    spans = [Span(0, 1, "a", done=20), Span(3, 10, "b"), Span(10, 11, "c", done=15)]
    spans.append(Span(15, 20, "d"))
    assert timeline.shared(spans, waits_count=True) == {"a": 3, "b": 7, "c": 5, "d": 5}


def test_an_instruction_without_a_name_takes_that_of_its_user():
    hlo = Hlo(TEXT)
    assert (hlo.module, hlo.source("copy")) == ("jit_step", "jit(step)/while")
    assert [hlo.communicates(name) for name in ("loop", "sum")] == [False, True]


def event(name, start, end, **stats):
    return SimpleNamespace(name=name, start_ns=start * 1e9, end_ns=end * 1e9, stats=stats.items())


def ran(name, start, end, module="jit_step"):
    return event(name, start, end, hlo_op=name, hlo_module=module)


def data_of(**planes):
    def plane(name, events):
        name = name.replace("gpu", "/device:GPU:")
        return SimpleNamespace(name=name, lines=[SimpleNamespace(events=events)])

    return SimpleNamespace(planes=[plane(*item) for item in planes.items()])


def test_on_the_cpu_a_late_end_counts_and_a_loop_and_the_profilers_cost_do_not():
    loop = [ran("loop", 2, 8), ran("tanh.1", 2, 5), ran("tanh.1", 5, 8)]
    late = [ran("sum", 8, 9), event("end: sum", 17, 18), ran("sum", 20, 30, "jit_other")]
    data = data_of(host=[event("fluxlet_step", 0, 40), ran("copy", 1, 2), *loop, *late])
    assert timeline.seconds_on_cpu([data], Hlo(TEXT)) == {
        "copy": 0,
        "tanh.1": 4,
        "sum": 9,
        IDLE: 23,
    }


def test_on_a_gpu_only_one_devices_events_count():
    steps = [ran("copy", 0, 1), ran("sum", 1, 4), ran("copy", 6, 7), ran("sum", 7, 10)]
    data = data_of(host=[ran("sum", 0, 50)], gpu0=steps, gpu1=steps)
    assert timeline.seconds_on_devices([data], Hlo(TEXT), 2) == {"copy": 1, "sum": 3, IDLE: 1}
    with pytest.raises(RuntimeError, match="CUPTI"):
        timeline.seconds_on_devices([data_of(host=steps)], Hlo(TEXT), 2)


def test_it_refuses_to_run_inside_a_transform():
    trainer = fl.Trainer(nn.Dense(4, 4), mse, optim.Descent())
    with pytest.raises(TypeError, match="inside a transform"):
        fl.jit(lambda x: trainer.profile(x, x))(jnp.ones((1, 4)))
