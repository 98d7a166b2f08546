"""Running a function ahead of the loop that uses its results."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_THREAD_NAME = "fluxlet-loader"


def map_ahead(
    f: Callable[[Job], Result], jobs: Iterable[Job], *, threads: int, ahead: int
) -> Generator[Result, None, None]:
    """`map(f, jobs)` in order, with `threads` threads working up to `ahead` jobs in advance.

    An exception is raised where its result would have come. Closing the generator ends the
    threads. With `ahead` zero there are none.
    """
    if ahead == 0:
        # Not `yield from map`, where a StopIteration from `f` would quietly cut the epoch short.
        for job in jobs:
            yield f(job)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix=_THREAD_NAME)
    try:
        submitted = (pool.submit(f, job) for job in jobs)
        pending = deque(islice(submitted, ahead))
        while pending:
            result = pending.popleft().result()
            pending.extend(islice(submitted, 1))
            yield result
    finally:
        # Wait, so that a data set is not still being read when its next reader starts; but the
        # garbage collector may close us from one of the threads that we would wait for.
        in_worker = threading.current_thread().name.startswith(_THREAD_NAME)
        pool.shutdown(wait=not in_worker, cancel_futures=True)
