"""NumPy's passes over large arrays, on two cores. XLA waits for these, so the second is idle."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

A = TypeVar("A")
B = TypeVar("B")
_LARGE = 2**19  # entries
_helper = ThreadPoolExecutor(1, "jaxsmooth")  # its thread starts at the first large array


def both(size: int, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """The results of two jobs on so many entries. If the helper is busy, this thread does the second too."""
    if size < _LARGE:
        return first(), second()
    other = _helper.submit(second)
    return first(), second() if other.cancel() else other.result()


def in_halves(write: Callable[..., object], *arrays: np.ndarray) -> None:
    """write(*arrays), for a function that treats each entry along their first long axis on its own."""
    if arrays[0].size < _LARGE:
        write(*arrays)
        return
    axis = int(np.argmax(np.greater(arrays[0].shape, 1)))
    first, second = zip(*(np.array_split(array, 2, axis) for array in arrays), strict=True)
    both(arrays[0].size, lambda: write(*first), lambda: write(*second))


def is_finite(values: np.ndarray) -> np.ndarray:
    in_halves(np.isfinite, values, finite := np.empty(values.shape, bool))
    return finite


def sort(values: np.ndarray) -> None:
    """In place, along the last axis."""
    if _LARGE <= values.size == values.shape[-1]:
        values.partition(-(-values.size // 2))
    in_halves(np.ndarray.sort, values)
