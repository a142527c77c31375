"""A sample of a stream's rows, of fixed size, that parts of the stream can pool."""

from typing import Any, NamedTuple

import numpy as np

from jaxsmooth.inputs.arrays import namespace
from jaxsmooth.support.distinct import row_keys

SIZE = 4096


class Reservoir(NamedTuple):
    """The rows of lowest rank, if each of the stream's rows had a random rank in (0, 1)."""

    ranks: Any  # ascending, and infinite for padding
    x: Any
    y: Any
    weights: Any

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> "Reservoir":
        """From a block whose live rows come first. The first seeds the choice, so that a script repeats."""
        count = int(np.count_nonzero(weights))
        random, steps = np.random.default_rng(row_keys(np, x[:1], y[:1])), np.arange(SIZE)
        rows = np.resize(random.choice(count, min(count, SIZE), replace=False), SIZE)
        ranks = np.where(steps < count, (steps + random.uniform()) / count, np.inf)
        return cls(ranks, x[rows], y[rows], weights[rows] * (steps < count))

    def merged(self, other: "Reservoir") -> "Reservoir":
        xp = namespace((self, other))
        both = [xp.concatenate(pair) for pair in zip(self, other, strict=True)]
        kept = xp.argsort(both[0], stable=True)[:SIZE]
        return Reservoir(*(column[kept] for column in both))
