"""A line that says what a long job is doing. It shows in a terminal or a notebook, and never in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

DELAY = 3.0  # seconds before it appears
_REDRAW = 0.5


class Task:
    """A thread draws it, since compiling holds the caller's."""

    def __init__(self, doing: str, unit: str, total: int | None) -> None:
        self.doing, self.unit, self.total = doing, unit, total
        self.done, self.compiling, self.start = 0, False, time.monotonic()
        self._thread: threading.Thread | None = None

    def may_be_long(self) -> None:
        """Only now does it take a thread, which would slow a small job."""
        if self._thread is None:
            self._finished = threading.Event()
            self._thread = threading.Thread(target=self._draw, daemon=True)
            self._thread.start()

    def finish(self) -> None:
        if self._thread is not None:
            self._finished.set()
            self._thread.join()

    @property
    def _label(self) -> str:
        return f"jaxsmooth is {self.doing}" + " (compiling)" * self.compiling

    def _draw(self) -> None:
        if self._finished.wait(self.start + DELAY - time.monotonic()):
            return
        with _bar(self._label, self.unit, self.total) as bar:
            bar.start_t = time.time() - (time.monotonic() - self.start)
            while True:
                bar.n = self.done
                bar.set_description_str(self._label)
                if self._finished.wait(_REDRAW):
                    return


_current: ContextVar[Task | None] = ContextVar("task", default=None)


@contextmanager
def task(doing: str, unit: str = "", total: int | None = None) -> Iterator[Task]:
    """A job, or the one that it is a part of. With a `unit`, it shows how many are `done`."""
    if (outer := _current.get()) is not None:
        yield outer
        return
    token = _current.set(own := Task(doing, unit, total))
    try:
        if unit:
            own.may_be_long()
        yield own
    finally:
        _current.reset(token)
        own.finish()


def _bar(label: str, unit: str, total: int | None) -> Any:
    import tqdm  # imported late, to keep it out of the import of jaxsmooth

    class Bar(tqdm.tqdm):
        monitor_interval = 0  # no thread of its own

    Bar.set_lock(threading.RLock())  # tqdm's own lock would fix the start method of multiprocessing
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    # The plain bar redraws in a notebook too, and unlike the widget needs no further package.
    disable = False if hasattr(shell, "kernel") else None
    form = None if unit else "{desc} [{elapsed}]"
    return Bar(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=not total,
        bar_format=form,
        leave=False,
        disable=disable,
    )
