"""Seeded data for the timings."""

import numpy as np


def wave(n: int, curves: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unsorted uniform x, the curve sin(12(x + 0.2))/(x + 0.2) with N(0, 1) noise, and the curve itself."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=n)
    truth = np.sin(12 * (x + 0.2)) / (x + 0.2)
    return x, truth + rng.normal(size=(curves, n) if curves else n), truth
