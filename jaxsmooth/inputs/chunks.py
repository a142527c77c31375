"""A stream's chunks, checked and repacked into blocks of one size, so that one program serves them all."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxsmooth.inputs.arrays import is_traced
from jaxsmooth.inputs.frames import read_labelled, read_new_x
from jaxsmooth.inputs.labels import Labels
from jaxsmooth.inputs.layout import Layout, aligned_empty
from jaxsmooth.inputs.observations import check_rows, read_table
from jaxsmooth.seam import Smoother
from jaxsmooth.seam.storage import NO_ROWS
from jaxsmooth.support.loops import block_length
from jaxsmooth.trees import pytree

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # x, y and weights


@pytree
class NoRows(Layout):
    """The layout of a streamed fit."""

    def restore(self, values: Any, axis: int = -1, unknown: float = np.nan) -> Any:
        raise ValueError(NO_ROWS)


def read_chunk(chunk: Any, number: int, smoother: Smoother, labels: Labels | None) -> tuple[Any, Any]:
    """The labels of the stream's first chunk, and the live x, y and weights, or None if there are none."""
    try:
        if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
            raise TypeError(f"It is a {type(chunk).__name__}. Give a tuple (x, y) or (x, y, weights).")
        if is_traced(chunk):
            raise TypeError("It is traced. Stream outside jit, vmap and grad, or use jaxsmooth.fit.")
        if all(part is None or np.shape(part)[:1] == (0,) for part in chunk):
            return labels, None
        given_x, y, weights = (*chunk, None)[:3]
        own, x, y, (weights,) = read_labelled(given_x, y, smoother, exact=False, weights=weights)
        if labels is not None and own.x != labels.x:
            x = read_new_x(given_x, labels, smoother.x_ndim == 2, "x")
        labels = labels or own
        rows = jax.tree.map(np.asarray, read_table(x, y, smoother, weights))
        x, y, weights = rows.x, rows.y, rows.weights
        if np.isfinite(x).all() and np.isfinite(y).all() and weights is None:
            return labels, (x, y, None)
        check_rows(x, y, weights)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Chunk {number} of the stream, counting from 0: {error}") from error
    live = np.isfinite(x).reshape(len(x), -1).all(axis=1) & np.isfinite(y)
    live &= weights is None or weights > 0
    if not live.all():
        x, y, weights = x[live], y[live], None if weights is None else weights[live]
    return labels, (x, y, weights) if len(x) else None


def repack(chunks: Iterator[tuple]) -> Iterator[Rows]:
    """Copies of the rows in blocks of one size. The last is filled up with weight 0."""
    block, filled = None, 0
    for x, y, weights in chunks:
        size, start = max(block_length(1 + x[0].size) // 8192, 1) * 8192, 0
        while start < len(x):
            if block is None:  # a fresh one each time, since JAX may still be reading the last
                block = (aligned_empty((size, *x.shape[1:])), aligned_empty((size,)), aligned_empty((size,)))
            count = min(size - filled, len(x) - start)
            for target, source in zip(block, (x, y, weights), strict=True):
                target[filled : filled + count] = 1 if source is None else source[start : start + count]
            start, filled = start + count, filled + count
            if filled == size:
                yield block
                block, filled = None, 0
    if block is not None:
        block[0][filled:], block[1][filled:], block[2][filled:] = block[0][0], 0, 0
        yield block
