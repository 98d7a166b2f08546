import faulthandler
import multiprocessing
import os
import signal

import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import optim
from fluxlet.core import atomic

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")


@pytest.fixture(autouse=True)
def _handlers_restored():
    numbers = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGALRM)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_every_handler_waits_and_then_runs_even_if_another_raises():
    events = []
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    signal.signal(signal.SIGUSR2, lambda *_: events.append("handler"))
    with pytest.raises(ZeroDivisionError), atomic():  # noqa: PT012
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        events.append("end")
    assert events == ["end", "handler"]


def test_a_handler_that_is_installed_during_a_span_stays():
    signal.signal(signal.SIGUSR1, print)
    signal.signal(signal.SIGUSR2, print)
    with atomic():
        assert signal.signal(signal.SIGUSR1, max) is print
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    with atomic():
        pass
    assert (signal.getsignal(signal.SIGUSR1), signal.getsignal(signal.SIGUSR2)) == (max, 1)


def test_a_handler_waits_even_in_the_span_that_installs_it():
    events = []
    with atomic():
        signal.signal(signal.SIGUSR1, handler := lambda *_: events.append("handler"))
        signal.raise_signal(signal.SIGUSR1)
        events.append(signal.getsignal(signal.SIGUSR1))
    assert events == [handler, "handler"]


def test_a_span_leaves_a_handler_that_c_code_has_chained(tmp_path):
    events = []
    signal.signal(signal.SIGUSR1, lambda *_: events.append("handler"))
    with (tmp_path / "stack").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        with atomic():
            pass
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert events == ["handler"]
    assert __file__ in (tmp_path / "stack").read_text()


@pytest.mark.parametrize(
    "transform",
    [
        fl.jit,
        fl.remat,
        lambda f: lambda w: fl.gradient(f, w),
        lambda f: lambda w: fl.vmap(lambda x: x * f(w))(np.ones(2, np.float32)),
    ],
)
def test_a_handler_never_sees_a_tracer_but_ctrl_c_abandons_a_trace(transform):
    w, seen = fl.Param(3.0), []

    def signalled(number):
        def f(w):
            signal.raise_signal(number)
            seen.append("traced")
            return w * w

        return f

    signal.signal(signal.SIGUSR1, lambda *_: seen.append(float(np.asarray(w.value))))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    transform(signalled(signal.SIGUSR1))(w)
    with pytest.raises(KeyboardInterrupt):
        transform(signalled(signal.SIGINT))(w)
    assert seen == ["traced", 3]


def test_a_handler_sees_only_whole_updates():
    model = [fl.Param(np.zeros(256, np.float32)) for _ in range(4)]
    optimizer, spreads = optim.setup(optim.Descent(1), model), []
    gradients = {param: jnp.ones(256) for param in model}
    signal.signal(signal.SIGALRM, lambda *_: spreads.append(np.ptp([p + 0 for p in model])))
    for count, delay in enumerate(np.random.default_rng(0).uniform(1e-5, 5e-4, 200)):
        optimizer.update(gradients)  # This one copies the arrays that the handler has read.
        signal.setitimer(signal.ITIMER_REAL, delay)
        while len(spreads) == count:
            optimizer.update(gradients)
    assert spreads == [0] * 200


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_is_forked_during_a_span_takes_signals():
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(7))
    process = multiprocessing.get_context("fork").Process
    with atomic():
        (worker := process(target=signal.raise_signal, args=[signal.SIGUSR1])).start()
    worker.join()
    assert worker.exitcode == 7
