"""How long each instruction of a program takes, by JAX's profiler."""

import collections
import itertools
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
from jax.profiler import ProfileData, ProfileEvent, ProfilePlane

from fluxlet.train.inspection.hlo import Hlo

Seconds = collections.defaultdict[str, float]
Item = TypeVar("Item")

IDLE = ""
"""Stands for an instruction while none runs, and the host is at work."""

_STEP, _END = "fluxlet_step", "end: "


class Span(NamedTuple):
    """One run of an instruction, in seconds."""

    start: float
    end: float
    name: str
    done: float = 0.0
    """On the CPU it may return and go on in other threads. It has finished by this time, but
    perhaps long before: XLA notes the time only after running the instructions that waited."""


def recorded(step: Callable[[], object], count: int, *, waits: bool) -> ProfileData:
    """The profiler's record of `count` steps. If it `waits`, each ends before the next begins."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for number in range(count):
                with jax.profiler.TraceAnnotation(_STEP):
                    result = step()
                    if waits or number == count - 1:
                        jax.block_until_ready(result)
        return ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))


def call_seconds(records: Sequence[ProfileData]) -> list[float]:
    """How long each recorded call took."""
    return [call.end - call.start for data in records for call in _calls(_events(data.planes))]


def seconds_on_cpu(records: Sequence[ProfileData], hlo: Hlo) -> Seconds:
    """The time of each instruction in a typical step, with any wait before it.

    `IDLE` has the time before the first and after the last, with the profiler's cost still in it.
    """
    steps = [step for data in records for step in _steps(data, hlo)]
    typical = middle_half(steps, lambda step: step[0])
    seconds = _sum(shared(spans, waits_count=True) for _, spans in typical)
    outside = sum(whole for whole, _ in typical) - sum(seconds.values())
    runs = collections.Counter(span.name for _, spans in typical for span in spans)
    # Recording an instruction takes about a microsecond, which is all that the smallest ones show.
    # Every step has some that do next to nothing, such as adding to a counter.
    each = {name: seconds[name] / runs[name] for name in runs}
    limit = 2 * min(each.values())
    smallest = [name for name in runs if each[name] <= limit]
    cost = statistics.fmean([each[n] for n in smallest], [runs[n] for n in smallest])
    totals = {name: max(each[name] - cost, 0) * runs[name] for name in runs} | {IDLE: outside}
    return Seconds(float, {name: total / len(typical) for name, total in totals.items()})


def seconds_on_devices(records: Sequence[ProfileData], hlo: Hlo, count: int) -> Seconds:
    """The time of each instruction, and of `IDLE`, in the mean of the records' `count` steps."""
    total = _sum(shared(_spans(_first_device(data), hlo), waits_count=False) for data in records)
    return Seconds(float, {name: seconds / count for name, seconds in total.items()})


def shared(spans: Sequence[Span], *, waits_count: bool) -> Seconds:
    """The time from the first start to the last end. Spans that overlap share it equally.

    Time in no span goes to the latest one that is not yet `done`; failing that, to the next one if
    `waits_count`, and otherwise to `IDLE`.
    """
    edges = [(s.start, "begin", s) for s in spans] + [(s.end, "end", s) for s in spans]
    edges += [(s.done, "finish", s) for s in spans if s.done > s.end]
    seconds, now = Seconds(float), min(edges)[0]
    running, elsewhere = list[Span](), list[Span]()
    for time, edge, span in sorted(edges):
        names = [s.name for s in running or elsewhere[-1:]] or [span.name if waits_count else IDLE]
        for name in names:
            seconds[name] += (time - now) / len(names)
        now = time
        if edge == "begin":
            running.append(span)
        elif edge == "end":
            running.remove(span)
            elsewhere += [span] * (span.done > span.end)
        else:
            elsewhere.remove(span)
    return seconds


def middle_half(items: Sequence[Item], size: Callable[[Item], float]) -> list[Item]:
    """Without the extremes, which a busy machine makes."""
    dropped = (len(items) + 1) // 4
    return sorted(items, key=size)[dropped : len(items) - dropped]


def _steps(data: ProfileData, hlo: Hlo) -> list[tuple[float, list[Span]]]:
    """The time of each call, and the instructions that it ran."""
    events = _events(data.planes)
    spans = _spans(events, hlo)
    return [
        (end - start, [s._replace(done=min(s.done, end)) for s in spans if start <= s.start < end])
        for start, end, *_ in _calls(events)
    ]


def _calls(events: Iterable[ProfileEvent]) -> list[Span]:
    return [Span(e.start_ns * 1e-9, e.end_ns * 1e-9, _STEP) for e in events if e.name == _STEP]


def _first_device(data: ProfileData) -> list[ProfileEvent]:
    """The events of the first accelerator that ran any instruction."""
    devices = (_events([plane]) for plane in data.planes if plane.name.startswith("/device:"))
    return next((events for events in devices if any("hlo_op" in _stats(e) for e in events)), [])


def _events(planes: Iterable[ProfilePlane]) -> list[ProfileEvent]:
    return [event for plane in planes for line in plane.lines for event in line.events]


def _stats(event: ProfileEvent) -> dict[str, Any]:
    # Newer jaxlibs warn of their own type here, and abort the process if warnings are errors.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return dict(event.stats)


def _spans(events: Iterable[ProfileEvent], hlo: Hlo) -> list[Span]:
    """In order, without a loop or the like whose body has spans of its own."""
    spans: list[Span] = []
    unfinished: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
    for event in sorted(events, key=lambda event: event.start_ns):
        if (title := event.name).startswith(_END):
            if waiting := unfinished[title.removeprefix(_END)]:
                place = waiting.popleft()
                spans[place] = spans[place]._replace(done=event.end_ns * 1e-9)
            continue
        stats = _stats(event)
        if stats.get("hlo_module") == hlo.module and stats.get("hlo_op") in hlo.instructions():
            unfinished[stats["hlo_op"]].append(len(spans))
            spans.append(Span(event.start_ns * 1e-9, event.end_ns * 1e-9, stats["hlo_op"]))
    if not (names := {span.name for span in spans}):
        raise RuntimeError(
            "JAX's profiler recorded none of the step's operations. On an NVIDIA GPU it needs the "
            "CUPTI library."
        )
    outer = {name for name in names if hlo.encloses(name, names)}
    return [span for span in spans if span.name not in outer]


def _sum(parts: Iterable[Seconds]) -> Seconds:
    total = Seconds(float)
    for name, seconds in itertools.chain.from_iterable(part.items() for part in parts):
        total[name] += seconds
    return total
