"""Time one tool on one job. Each runs in a process of its own, so that first calls and memory are its own."""

import importlib.util
import multiprocessing
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

BUDGET = 3.0  # seconds of repeated calls


class Python(NamedTuple):
    """A module-level function, or a partial of one, from (x, y) to fitted values."""

    call: Callable
    needs: str = "jaxsmooth"


class R(NamedTuple):
    """An expression in x and y that gives fitted values. A matrix y has a column for each curve."""

    code: str
    needs: str = "stats"


class Job(NamedTuple):
    title: str
    data: Callable  # () → x, y and the true curve
    tools: dict[str, Python | R]  # jaxsmooth first


class Timing(NamedTuple):
    seconds: float  # the median of the calls after the first
    first: float
    megabytes: float  # the peak of the whole process
    error: float  # RMS, against the true curve


def run_r(script: str, **arrays: np.ndarray) -> np.ndarray:
    """The numbers that an R script leaves in `out`. Arrays arrive as they are, but y transposed."""
    with tempfile.TemporaryDirectory() as folder:
        lines = []
        for name, array in arrays.items():
            array = np.asarray(array, float)
            array = array.T if name == "x" else array
            array.tofile(Path(folder, name))
            shape = f"; dim({name}) <- c{array.shape[::-1]}" * (array.ndim > 1)
            lines.append(f'{name} <- readBin("{name}", "double", {array.size}){shape}')
        Path(folder, "run.R").write_text("\n".join([*lines, script, 'writeBin(as.double(out), "out")']))
        subprocess.run(["Rscript", "run.R"], cwd=folder, check=True, capture_output=True, text=True)
        return np.fromfile(Path(folder, "out"))


def installed(tool: Python | R) -> bool:
    if isinstance(tool, Python):
        return importlib.util.find_spec(tool.needs) is not None
    command = ["Rscript", "-e", f"library({tool.needs})"]
    return bool(shutil.which("Rscript")) and subprocess.run(command, capture_output=True).returncode == 0


def compile_in_full() -> None:
    """From now on, time the programs that a long loop ends with."""
    importlib.import_module("jaxsmooth.support.programs").PAYBACK = 0
    importlib.import_module("jaxsmooth.core.repeats").THRESHOLD = 0


def measure(job: Job, tool: Python | R) -> Timing:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, job.data, tool).result()


def _measure(data: Callable, tool: Python | R) -> Timing:
    x, y, truth = data()
    if isinstance(tool, R):
        out = run_r(_R_LOOP.format(budget=BUDGET, **tool._asdict()), x=x, y=y)
        fitted, times, process = out[: y.size].reshape(y.shape), out[y.size :], resource.RUSAGE_CHILDREN
    else:
        importlib.import_module(tool.needs)
        times, process = [], resource.RUSAGE_SELF
        while len(times) < 2 or sum(times[1:]) < BUDGET:
            fitted = None  # free the last result first
            start = time.perf_counter()
            fitted = np.asarray(tool.call(x, y))
            times.append(time.perf_counter() - start)
            if len(times) == 1 and tool.needs == "jaxsmooth":
                compile_in_full()
                tool.call(x, y)
    peak = resource.getrusage(process).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Timing(
        median(times[1:] if len(times) > 1 else times),
        times[0],
        peak,
        np.sqrt(np.mean((fitted - truth) ** 2)),
    )


# R compiles nothing, so a slow call is timed once.
_R_LOOP = """
suppressMessages(library({needs}))
times <- c()
while (sum(times) < 2 * {budget}) {{
  start <- Sys.time()
  result <- {{ {code} }}
  times <- c(times, as.double(Sys.time() - start, units = "secs"))
}}
out <- c(result, times)
"""
