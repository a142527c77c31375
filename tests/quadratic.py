"""A shaped spline by SciPy's bounded least squares, in coordinates where each constraint is a bound."""

import numpy as np
from scipy.optimize import lsq_linear

import jaxsmooth as js


def cone(spline):
    """Columns whose combinations are the B-spline coefficients, and how many of the first may be negative."""
    sequence = np.asarray(js.basis.knot_sequence(spline.knots, spline.bounds, spline.degree))
    greville = np.convolve(sequence[1:-1], np.ones(spline.degree) / spline.degree, "valid")
    names, identity = np.atleast_1d(spline.shape).tolist(), np.eye(len(greville))
    slopes = np.diff(identity, axis=0) / np.diff(greville)[:, None]
    rise, bend = (
        (up in names) - (down in names) for up, down in (("increasing", "decreasing"), ("convex", "concave"))
    )
    rows = [
        (rise or 1) * slopes[:1] if rise == bend else (rise or 1) * slopes[-1:],
        bend * np.diff(slopes, axis=0),
    ]
    return np.linalg.inv(np.vstack([identity[:1], *(rows if bend else [rise * slopes])])), 1 if rise else 2


def matrices(x, spline):
    """The basis, the root of λP and the lower bounds, in those coordinates."""
    (columns, free), parts = cone(spline), (spline.knots, spline.bounds, spline.degree)
    root = (
        float(spline.lam) ** 0.5 * np.asarray(js.penalty.derivative_root(*parts, spline.order or 2)) @ columns
    )
    return (
        np.asarray(js.basis.bspline(x, *parts)) @ columns,
        root,
        np.where(np.arange(len(columns)) < free, -np.inf, 0),
    )


def solve(basis, root, lower, y, weights):
    """The fitted values, and L with the active constraints held."""
    matrix = np.vstack([np.sqrt(weights)[:, None] * basis, root])
    sizes, right = np.linalg.norm(matrix, axis=0), np.pad(np.sqrt(weights) * y, (0, len(root)))
    found = lsq_linear(matrix / sizes, right, (lower, np.inf), "bvls", 1e-15, max_iter=5000)
    free = found.active_mask == 0
    rows = (basis / sizes)[:, free] @ np.linalg.pinv((matrix / sizes)[:, free])[:, : len(y)]
    return basis @ (found.x / sizes), rows * np.sqrt(weights)
