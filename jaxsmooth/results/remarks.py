"""What a summary says where the data do not look as the fit assumed."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsmooth.engines.penalized.shaped import Shaped
from jaxsmooth.errors import evidence
from jaxsmooth.inputs.arrays import is_opaque
from jaxsmooth.smoothers.terms.random import Random
from jaxsmooth.support.text import in_curves, value_range

if TYPE_CHECKING:
    from jaxsmooth.results.fit import Fit


def remarks(fit: "Fit") -> list[str]:
    if is_opaque(fit.problem):
        return []
    lines, is_against = _shape(fit) if isinstance(fit._linear_problem, Shaped) else ([], False)
    return lines if is_against or not fit.problem.design.storage.complete else lines + _residuals(fit)


def _shape(fit: Any) -> tuple[list[str], bool]:
    """What it costs, and whether that is far more than chance would make it, even for a flat curve."""
    linear, smoother = fit._linear, fit.problem.smoother
    names = ", ".join(
        " and ".join(own.shapes) for own in getattr(smoother, "terms", [smoother]) if own.shapes
    )
    active, count, rss, df = map(np.asarray, linear._read(Shaped.cost))
    rise, is_known = np.maximum(np.asarray(linear.rss) - rss, 0), linear.problem.noise.known
    with np.errstate(all="ignore"):
        excess = rise / np.fmax(rss / (np.asarray(linear.n) - df), is_known)
        cost = f"χ² by {value_range(rise, '.3g')}" if is_known else f"the RSS by {_percent(rise / rss)}"
    lost = np.maximum(df - np.asarray(linear.df), 1)
    is_against = excess > 3 + lost + 3 * np.sqrt(2 * lost)
    said = f"{value_range(active, '.0f')} of {np.nanmax(count):.0f} constraints bind, and raise {cost}"
    said = said if np.nanmax(active) else "no constraint binds"
    against = f"shape     {in_curves(is_against)}the data run against it, or turn too fast for the knots"
    return [f"shape     {names}: {said}", *[against] * bool(is_against.any())], bool(is_against.any())


def _percent(shares: np.ndarray) -> str:
    return value_range(100 * np.nan_to_num(shares, posinf=np.inf), ",.1f") + "%"


def _residuals(fit: "Fit") -> list[str]:
    if fit.family is not None:
        with np.errstate(all="ignore"):
            return _dispersion(fit)
    weights, residuals = np.asarray(fit.weights), np.asarray(fit.residuals)
    weights = np.where(np.isfinite(residuals), weights, 0)
    with np.errstate(all="ignore"):
        lines = _far_value(fit, weights)
        return lines or ([] if fit.findings.weighed_correlation else _correlation(fit, weights, residuals))


def _dispersion(fit: Any) -> list[str]:
    """Where the rows clearly vary more or less than a family with no parameter for that allows."""
    if fit.family.parameters:
        return []
    spare, excess = np.asarray(fit.n) - np.asarray(fit.df), np.asarray(fit._statistics.excess)
    over = excess > np.maximum(1.2, 1 + 3 * np.sqrt(2 / spare))
    over &= np.asarray(fit.converged)
    under = (
        (np.maximum(fit.dispersion, fit.deviance / spare) < 0.1)
        & (spare > 10)
        & (np.asarray(fit.status) == 0)
    )
    remedy = (
        'family="negative_binomial"'
        if fit.family.link == "log"
        else "a random term with a level for each row"
    )
    said = [
        (
            over,
            f"y varies more than the family allows. Bands and `p_value` allow for that, "
            f"but `se` and the tables of a summary do not. Try {remedy}",
        ),
        (
            under,
            "y varies far less than the family assumes, so the fit may be too smooth. "
            "If it is a rate or a proportion, give its exposure or its trials as `weights`",
        ),
    ]
    return [f"variance  {in_curves(found)}{text}" for found, text in said if found.any()]


def _far_value(fit: "Fit", weights: np.ndarray) -> list[str]:
    """Values beyond a gap in which the rest would fit twice, if they are fewer than the rest."""
    y, count = np.where(weights > 0, fit.layout.restore(fit._given[0]), np.nan), np.sum(weights > 0, axis=-1)
    for sign in (-1, 1):
        ordered = np.sort(sign * y, axis=-1)
        spread = ordered[..., :-1] - np.take_along_axis(ordered, count[..., None] // 20, -1)
        rest = np.arange(1, y.shape[-1])
        gaps = (np.diff(ordered) > 2 * spread) & (spread > 0) & (rest >= 10) & (2 * rest > count[..., None])
        if (found := gaps.any(axis=-1)).any():
            value = value_range(sign * np.fmax.reduce(ordered, axis=-1)[found])
            remedy = "set it to NaN" + " or pass errors=js.Robust()" * (fit.findings.kept is None)
            said = f"y = {value} lies far outside the rest. If it is an error, {remedy}"
            return [f"outlier   {in_curves(found)}{said}"]
    return []


def _correlation(fit: "Fit", weights: np.ndarray, residuals: np.ndarray) -> list[str]:
    """Between neighbours in x, or for a matrix x in the table."""
    smoother = fit.problem.smoother
    along = fit.layout.restore(fit.problem.design.x) if smoother.x_ndim == 1 else np.arange(fit.layout.size)
    x = np.broadcast_to(np.asarray(along), residuals.shape)
    order = np.argsort(x, axis=-1)
    x, weights, residuals = (np.take_along_axis(a, order, -1) for a in (np.nan_to_num(x), weights, residuals))
    means = evidence.means_of(np, x, weights, np.nan_to_num(residuals), residuals)
    df = np.asarray(fit.df) - _df_between_strangers(fit)
    # A smoother's weight on a row's neighbour falls away as it nears interpolation.
    score, correlation = evidence.correlation_score(np, means, df * np.clip(1 - df / means.count, 0, 1))
    found = (
        (score > 4) & (correlation > 0) & (evidence.squares(np, means)[0] > np.asarray(fit.problem.rounding))
    )
    if not found.any():
        return []
    where = "along x" if smoother.x_ndim == 1 else "from row to row"
    has_subjects = fit.labels.encoder is not None or fit.problem.design.unordered
    column = "" if smoother.x_ndim == 1 else "column=<time>, by=<subject>" if has_subjects else "column=…"
    remedy = f"pass errors=js.AR1({column})" if smoother.penalized else "use a spline with errors=js.AR1()"
    return [
        f"errors    {in_curves(found)}the residuals are correlated {where}, so bands are too narrow. "
        f"Unless the fit is too smooth, {remedy}"
    ]


def _df_between_strangers(fit: "Fit") -> np.ndarray:
    """Random effects push apart the residuals of one level, which need not be neighbours in the table."""
    model: Any = fit.problem.smoother
    df = np.zeros(())
    for j in (j for j, term in enumerate(getattr(model, "terms", ())) if isinstance(term, Random)):
        codes = np.asarray(fit.problem.design.x)[..., : fit.layout.size, np.ravel(model.term_columns[j])[0]]
        df = df + np.asarray(fit._term_dfs)[..., j] * np.mean(np.diff(codes) != 0, axis=-1)
    return df
