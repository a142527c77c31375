"""A long table as a few batches of groups of like size, so that padding costs little."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxsmooth.inputs.arrays import as_exact, is_traced, namespace
from jaxsmooth.inputs.data import Data, arrange_traced
from jaxsmooth.inputs.dates import Times, is_missing, is_time, numpy_time, to_days
from jaxsmooth.inputs.layout import Layout, padded_size
from jaxsmooth.inputs.observations import Observations
from jaxsmooth.seam import Smoother
from jaxsmooth.smoothers.several import is_bare
from jaxsmooth.support.loops import block_length
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import per_row

# Each width compiles afresh, which takes about as long as fitting this many more rows of padding.
_SPARE_ROWS = 2**16


def read_labels(groups: Any, n: int, name: str = "groups") -> tuple[list, np.ndarray]:
    """The distinct labels, sorted if they can be, and each row's index among them, or −1 if it has none."""
    if is_traced(groups):
        raise TypeError("`groups` is traced, but it decides the shapes. Close over it, as a NumPy array.")
    # NumPy would turn a list that mixes text with numbers or NaN into text, and tuples into columns.
    array = np.fromiter(groups, object) if isinstance(groups, list | tuple) else as_exact(groups)
    if array.shape not in [(n,), (n, 1)]:
        raise ValueError(f"`{name}` has shape {array.shape}, but `x` has {n} rows. Give one label for each.")
    known, array = ~np.ma.getmaskarray(array).ravel(), np.asarray(array).ravel()
    codes = np.full(n, -1)
    if array.dtype == object:
        labels = [label for label in dict.fromkeys(array[known]) if not is_missing(label)]
        with contextlib.suppress(TypeError):  # labels of mixed types keep the order of the table
            labels = sorted(labels)
        index = {label: code for code, label in enumerate(labels)}
        codes[known] = [index.get(label, -1) for label in array[known]]
    else:
        known &= array == array
        distinct, codes[known] = np.unique(array[known], return_inverse=True)
        labels = list(distinct) if array.dtype.kind in "mM" else distinct.tolist()
    if not labels:
        raise ValueError(f"Every label in `{name}` is missing. Give each row the label of its group.")
    return labels, codes


def label_key(label: Any) -> Any:
    """What a group is looked up by. Equal dates from different libraries do not hash alike."""
    if not is_time(label) or is_missing(label):
        return label
    time = numpy_time(label)
    return time.dtype.kind, *(float(part) for part in to_days(Times(np.asarray(time))))


@dataclasses.dataclass(frozen=True)
class Block:
    members: np.ndarray  # (groups,): the index of each one's label
    rows: np.ndarray  # (slots, width): its rows of the table, then −1. Spare slots repeat the last group

    def rows_of(self, column: Any) -> Any:
        return column.reshape(-1)[self.rows]


def blocks(codes: np.ndarray, whole: bool) -> Iterator[Block]:
    """Narrow to wide. Unless `whole`, each class of sizes is cut into blocks with few distinct shapes."""
    sizes = np.bincount(codes[codes >= 0])
    order = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    starts = np.cumsum(sizes) - sizes
    for members, width in _classes(sizes):
        slots = min(1 << (len(members) - 1).bit_length(), block_length(max(width, 256)))
        slots = len(members) if whole or (width > 4096 and len(members) < slots) else slots
        for first in range(0, len(members), slots):
            own = members[first : first + slots]
            filled, steps = np.pad(own, (0, slots - len(own)), mode="edge")[:, None], np.arange(width)
            rows = np.where(steps < sizes[filled], order.take(starts[filled] + steps, mode="clip"), -1)
            yield Block(own, rows)


def _classes(sizes: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Groups within a factor of 4 in size, and the width to pad them to. A small class joins the next."""
    ranks = np.ceil(np.log2(np.maximum(sizes, 16)) / 2).astype(int)
    classes: list[tuple[np.ndarray, int]] = []
    for rank in np.unique(ranks)[::-1]:
        members = np.flatnonzero(ranks == rank)
        if classes and len(members) * classes[0][1] <= _SPARE_ROWS:
            classes[0] = (np.append(members, classes[0][0]), classes[0][1])
        else:
            classes.insert(0, (members, min(4 ** int(rank), padded_size(int(sizes[members].max())))))
    return classes


def arrange_block(block: Block, rows: Observations, smoother: Smoother) -> tuple[Data, Layout]:
    """The core's data for curves that each have their own x."""
    present, index = block.rows >= 0, block.rows
    weights = namespace(rows.weights).where(present, 1.0 if rows.weights is None else rows.weights[index], 0)
    return _arrange(rows.x[index], rows.y[index], weights, present, smoother.sorts, not is_bare(smoother))


@compiled("sort", "by_column")
def _arrange(x: Any, y: Any, weights: Any, present: Any, sort: bool, by_column: bool) -> tuple[Data, Layout]:
    def one(x: Any, y: Any, weights: Any, present: Any) -> tuple[Data, Layout]:
        # Padding takes the largest x, so that it stays last in a sort.
        kept = per_row(present, x)
        last = jnp.max(stop_gradient(x), 0, where=kept & jnp.isfinite(x), initial=-jnp.inf, keepdims=True)
        return arrange_traced(jnp.where(kept, x, last), y, weights, sort, by_column, 0)

    return jax.vmap(one)(x, y, weights, present)


def trimmed(layout: Layout, size: int) -> Layout:
    """One group's layout without its padding."""
    return replace(jax.tree.map(lambda leaf: leaf[:size], layout), size=size)
