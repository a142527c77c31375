"""An additive model from a formula and a frame."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxsmooth.errors.options import Errors, listed, series_labels
from jaxsmooth.families.family import Family
from jaxsmooth.inputs.alignment import require_aligned
from jaxsmooth.inputs.arrays import as_floats
from jaxsmooth.inputs.formulas.expressions import formulaic
from jaxsmooth.inputs.formulas.model import Formula
from jaxsmooth.inputs.formulas.tables import columns_of, count_rows, read_table
from jaxsmooth.inputs.observations import read_observations
from jaxsmooth.results.fit import Fit
from jaxsmooth.search import Descent, Grid
from jaxsmooth.search.criteria import Score
from jaxsmooth.verbs.fit import batch_of
from jaxsmooth.verbs.pipeline import read_plan, run


def gam(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    sigma: Any = None,
    errors: Errors = None,
    family: str | Family | None = None,
    offset: Any = None,
    criterion: str | Score | None = None,
    search: Grid | Descent | None = None,
) -> Fit:
    """Fit the additive model that a formula states, with every λ chosen by REML.

    A formula is code: it runs as Python, and sees the caller's names. Never take one from a stranger.

    Args:
        formula: Such as `"wage ~ s(age, by=job) + job + re(region)"`.
        data: A pandas or Polars frame, or a dictionary of columns. A row with a missing value in a
            column that is used is left out.
        weights: Inverse variances: a column's name, or a value for each row.
        sigma: The known s.d. of each error instead, in the same forms.
        errors: As for `fit`. The `column` and `by` of an `AR1` may be names.
        family: As for `fit`.
        offset: As for `fit`, or a column's name. Unlike the formula's `offset(…)`, predictions omit it.
        criterion: As for `fit`.
        search: As for `fit`.
    """
    if not (columns := columns_of(data)):
        raise TypeError(
            f"`data` must be a pandas or Polars frame, or a dictionary of columns, not {data!r:.40}."
        )
    require_aligned(
        data=list(columns.values()) if isinstance(data, dict) else data,
        weights=weights,
        sigma=sigma,
        offset=offset,
    )
    stated = Formula(formula, columns, formulaic("utils.context").capture_context(1))

    def column(values: Any) -> Any:
        return read_table(columns, [values], "data")[values] if isinstance(values, str) else values

    weights, sigma, offset = map(column, (weights, sigma, offset))
    if (by := series_labels(errors)) is not None:
        require_aligned(data=data, by=by)
        errors = [replace(own, by=column(by)) if hasattr(own, "by") else own for own in listed(errors)]
    scale, rows = sigma if weights is None else weights, count_rows(columns)
    for name, values in {"`weights` or `sigma`": scale, "`offset`": offset}.items():
        if np.shape(values) not in ((), (rows,)):
            raise ValueError(f"{name} has shape {np.shape(values)}. Give one for each of {rows} rows.")
    weighed = scale is None or np.asarray(as_floats(scale, "weights")) > 0
    model, labels, x, y = stated.read(weighed & (offset is None or ~np.isnan(as_floats(offset, "offset"))))
    plan = read_plan(
        labels, model, errors=errors, family=family, offset=offset, criterion=criterion, search=search
    )
    plan, observed = plan.screen(read_observations(x, y, plan.smoother, weights, sigma))
    return run(plan, [batch_of(observed)], lambda fit: fit)
