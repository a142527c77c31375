"""Figures, drawn with Matplotlib."""

import numpy as np

from jaxsmooth.result import Fit

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'Plots need Matplotlib. Install jaxsmooth with its `plot` extra: pip install ".[plot]" in its folder.'
    ) from error


def draw_fit(fit: Fit, ax: Axes | None) -> Axes:
    """The data and the curve. A fit to a matrix x has no one axis, so it shows y against ŷ."""
    if fit.status.ndim:
        raise ValueError("`plot` takes one curve. Pick it from the batch with fit[i].")
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    problem = fit.problem
    live = np.asarray(problem.design.weights) > 0
    y = np.asarray(problem.y)[live]
    if problem.smoother.x_ndim == 1:
        x = np.asarray(problem.design.x)[live]
        # Quantiles follow the detail where x is dense, and equal steps cross the gaps.
        shares = np.linspace(0, 1, 1024)
        grid = np.union1d(np.quantile(x, shares), x.min() + shares * np.ptp(x))
        curve, labels = np.asarray(fit.predict(grid)), ("x", "y")
    else:
        x = np.asarray(fit.fitted)[np.asarray(fit.layout.restore(live, unknown=0), bool)]
        grid = curve = np.array([x.min(), x.max()])
        labels = ("fitted", "y")
    crowded = len(x) > 5000
    ax.plot(x, y, "," if crowded else ".", color="0.55", rasterized=crowded)
    ax.plot(grid, curve, linewidth=2, label=f"{type(problem.smoother).__name__}, df {fit.df:.1f}")
    ax.set(xlabel=ax.get_xlabel() or labels[0], ylabel=ax.get_ylabel() or labels[1])
    return ax
