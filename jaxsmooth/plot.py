"""Figures, drawn with Matplotlib."""

from typing import Any

import numpy as np

from jaxsmooth.result import Fit
from jaxsmooth.smoothers.additive import Additive
from jaxsmooth.smoothers.tensor import Tensor
from jaxsmooth.terms import Term

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'Plots need Matplotlib. Install jaxsmooth with its `plot` extra: pip install ".[plot]" in its folder.'
    ) from error


def draw_fit(fit: Fit, ax: Any) -> Any:
    """The data, the curve and its band. A fit to a matrix x has no one axis, so it shows y against ŷ."""
    if fit.status.ndim:
        raise ValueError("`plot` takes one curve. Pick it from the batch with fit[i].")
    problem = fit.problem
    if isinstance(problem.smoother, Additive) and not isinstance(ax, Axes):
        return _draw_terms(fit, ax)
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    live = np.asarray(problem.design.weights) > 0
    if isinstance(problem.smoother, Tensor):
        return _draw_surface(fit, ax, np.asarray(problem.design.x)[live])
    y = np.asarray(problem.y)[live]
    if isinstance(fit, Term):  # partial residuals: y less the other terms
        y = np.add(np.asarray(fit.fitted), np.asarray(fit.residuals))[live[: fit.layout.size]]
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
    if problem.smoother.x_ndim == 1 and np.isfinite(fit.sigma2):
        ax.fill_between(
            grid, *fit.band(grid), color=ax.lines[-1].get_color(), alpha=0.25, lw=0, label="95% band"
        )
    ax.set(xlabel=ax.get_xlabel() or labels[0], ylabel=ax.get_ylabel() or labels[1])
    return ax


def _draw_terms(fit: Fit, axes: Any) -> np.ndarray:
    """A panel for each term."""
    terms = fit.terms
    if axes is None:
        rows, columns = -(-len(terms) // 3), min(len(terms), 3)
        figure = plt.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, j + 1) for j in range(len(terms))]
    if np.size(axes) < len(terms):
        raise ValueError(f"`ax` holds {np.size(axes)} axes. Give one for each of the {len(terms)} terms.")
    for j, (term, ax) in enumerate(zip(terms, np.ravel(axes), strict=False)):
        draw_fit(term, ax).set_title(f"term {j}, df {term.df:.1f}")
    return np.ravel(axes)


def _draw_surface(fit: Fit, ax: Axes, x: np.ndarray) -> Axes:
    """Contours over the first two variables, with any third at its median."""
    first, second = np.meshgrid(*np.linspace(x.min(axis=0), x.max(axis=0), 64).T[:2])
    held = np.median(x[:, 2:], axis=0)
    points = np.stack(np.broadcast_arrays(first, second, *held), axis=-1)
    contours = ax.contourf(first, second, np.asarray(fit.predict(points)), levels=15)
    ax.figure.colorbar(contours, ax=ax, label="fitted" + "".join(f" at x₃ = {value:.4g}" for value in held))
    if len(x) <= 5000:
        ax.plot(x[:, 0], x[:, 1], ".", color="white", markersize=2)
    ax.set(xlabel=ax.get_xlabel() or "x₁", ylabel=ax.get_ylabel() or "x₂")
    return ax
