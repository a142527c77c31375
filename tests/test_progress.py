"""What a long job says, and where."""

import io
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest

import jaxsmooth as js
from jaxsmooth.support import progress

X, Y = js.datasets.mcycle()


@pytest.fixture
def screen(monkeypatch):
    """A function that runs a job, and gives what it wrote."""

    def screen(job, terminal=True, delay=0):
        stream = io.StringIO()
        stream.isatty = lambda: terminal
        monkeypatch.setattr("sys.stderr", stream)
        monkeypatch.setattr(progress, "DELAY", delay)
        monkeypatch.setattr(progress, "_REDRAW", 0.005)
        job()
        return stream.getvalue()

    return screen


def slow_to_compile():
    def criterion(problem, lam):
        time.sleep(0.1)
        return js.gcv(problem, lam) + jax.numpy.asarray(time.time() * 1e-30)  # so it always compiles

    return js.fit(X, Y, criterion=criterion)


def slow_stream():
    def chunks():
        yield X, Y
        time.sleep(0.3)

    return js.fit_stream(chunks(), js.PSpline(knots=5, bounds=(0, 60)))


def test_a_fit_says_that_it_is_compiling_and_then_clears_the_line(screen):
    text = screen(slow_to_compile)
    assert "jaxsmooth is fitting (compiling) [00:0" in text
    assert "\n" not in text
    assert not text.split("\r")[-2].strip()


def test_a_stream_counts_its_rows(screen):
    assert " rows" in screen(slow_stream)


@pytest.mark.parametrize("job", [slow_to_compile, slow_stream])
def test_a_log_and_a_short_job_get_nothing(job, screen):
    assert screen(job, terminal=False) == screen(job, delay=600) == ""


def test_no_thread_outlives_a_job_that_fails(screen):
    before = threading.active_count()
    with pytest.raises(ValueError, match="distinct"):
        screen(lambda: js.fit(np.ones(9), Y[:9], js.PSpline(knots=2)))
    assert threading.active_count() == before


def test_the_line_leaves_multiprocessing_alone():
    script = """
import multiprocessing
from jaxsmooth.support.progress import _bar
_bar("", "rows", None).close()
assert multiprocessing.get_start_method(allow_none=True) is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)
