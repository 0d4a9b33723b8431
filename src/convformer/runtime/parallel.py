"""An order-preserving threaded map with bounded memory, and progress bars."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREAD_COUNT = 8


def count_cores() -> int:
    """Count the CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, prefetching one result for each thread.

    This speeds up functions that release the GIL: decoding, resizing and distance transforms.
    `items` is consumed lazily, in the calling thread.
    """
    thread_count = min(MAX_THREAD_COUNT, count_cores())
    futures: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def track_progress(
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterable[Item]:
    """Iterate over `items` with a progress bar, which is shown only on a terminal."""
    return tqdm(items, desc=description, total=total, leave=False, disable=None)
