"""The one way from batches of rows to fits: build, choose, wrap and report."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from jaxsmooth.core import repeats
from jaxsmooth.core.build import Request
from jaxsmooth.core.options import map_search, read_options
from jaxsmooth.core.tuning import Tuning
from jaxsmooth.errors.model import ErrorModel, Independent, Solution, map_columns
from jaxsmooth.errors.options import read_errors
from jaxsmooth.errors.quantiles import QuantileFindings
from jaxsmooth.families.problem import LaplaceProblem
from jaxsmooth.inputs.arrays import as_batch, batch_shape, is_traced
from jaxsmooth.inputs.labels import UNLABELLED, Labels
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.observations import Observations
from jaxsmooth.inputs.settings import in_days, with_levels
from jaxsmooth.inputs.sharded import everywhere
from jaxsmooth.results.family import FamilyFit
from jaxsmooth.results.fit import Fit
from jaxsmooth.results.quantiles import QuantileFit
from jaxsmooth.results.text import advise, explain
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.status import FIRST_FAILURE, Status
from jaxsmooth.support.checks import require_result_size
from jaxsmooth.support.progress import task
from jaxsmooth.trees import map_fields, take
from jaxsmooth.verbs.growth import grown

T = TypeVar("T", bound=Any)
Visit = Callable[[str, Any, int], Any]  # of a setting's name, its array, and its axes for one curve


class Batch(NamedTuple):
    """Curves that are built together."""

    shapes: dict[str, tuple[int, ...]]  # the batch axes of each argument
    build: Callable[[Request], tuple[Problem, Layout]]
    done: Callable[[Fit], object] = lambda fit: None
    rows: Callable[[Any], Any] = lambda column: column  # its part of a column of the table
    observations: Observations | None = None  # if it is built from these alone


class Plan(NamedTuple):
    """The checked options."""

    smoother: Smoother  # with its value left open
    tuning: Tuning
    errors: ErrorModel
    labels: Labels

    def map(self, visit: Visit) -> "Plan":
        """Replace each array that may differ from curve to curve."""
        visit_choice = _refusal("shared=True gives all the curves one value") if self.tuning.shared else visit
        tuning = replace(self.tuning, search=map_search(visit_choice, self.smoother, self.tuning.search))
        errors = map_fields(lambda *field: (visit if field[2] else visit_choice)(*field), self.errors)
        return Plan(map_fields(visit, self.smoother), tuning, errors, self.labels)

    def require_one_curve(self, reason: str) -> None:
        self.map(_refusal(reason))

    def screen(self, rows: Observations) -> tuple["Plan", Observations]:
        errors, rows = self.errors.screen(rows)
        return self._replace(errors=errors), rows

    def require_size(self, shape: tuple[int, ...]) -> None:
        """Raise unless the options suit a batch of this shape."""
        if self.tuning.shared and not shape:
            raise ValueError(
                "`shared` would be ignored, since this is one curve. Leave it out, or give all the curves to "
                "one call, as y of shape (curves, n) or through fit_groups. Under vmap each call sees one."
            )
        remedy = "Use a shorter search, or fit a part of the curves at a time."
        searches = 1 if self.tuning.shared else math.prod(shape)
        require_result_size(remedy, curves=searches, values=self.tuning.search.path_length(self.smoother))

    def for_batch(self, batch: Batch) -> tuple["Plan", Request]:
        """The plan with the batch's axes, and what to build for it."""
        shapes = dict(batch.shapes)

        def note_shape(name: str, array: Any, own: int) -> Any:
            shapes[name] = array.shape[: array.ndim - own]
            return array

        plan, shape = self.map(note_shape), batch_shape(shapes)
        self.require_size(shape)
        plan = self.map(lambda _, array, own: as_batch(array, own, len(shape))) if shape else plan
        smoother, tuning, errors, _ = plan
        totals_only, values = not tuning.criterion.reads_rows, None if tuning.shared else tuning.search
        return plan, Request(smoother, shape, values, totals_only, bool(errors.needs_rows))


def read_plan(labels: Labels | None, smoother: Any, **options: Any) -> Plan:
    """From the options of `fit`. A stream has no labels until it is read."""
    smoother, errors = with_levels(labels, smoother, options.get("errors"))
    smoother, search, errors = in_days(labels, smoother, options.get("search"), errors)
    smoother, tuning = read_options(smoother, search, *map(options.get, ("criterion", "df", "shared")))
    untouched = not options.get("shared") and all(
        options.get(name) is None for name in ("criterion", "search", "df")
    )
    errors = read_errors(errors, options.get("family"), options.get("offset"), smoother, untouched)
    errors = errors.check(smoother, tuning)
    return Plan(smoother.with_value(None), tuning, errors, labels or UNLABELLED)


def _refusal(reason: str) -> Visit:
    def refuse_batch(name: str, array: Any, own: int) -> Any:
        if array.ndim > own:
            raise ValueError(f"{reason}, but `{name}` has shape {array.shape}. Drop its batch axes.")
        return array

    return refuse_batch


def run(plan: Plan, batches: Sequence[Batch], wrap: Callable[..., T], names: Sequence | None = None) -> T:
    """wrap(*fits), with a fit for each batch. It has a `status` for each curve, and groups have `names`."""
    with task("fitting"):
        fits = _fit_all(plan, batches)
        result = wrap(*fits)
        _codes(result.status)  # this waits for the work

    def advice(status: Status) -> str:
        return advise(next(fit for fit in fits if status in _codes(fit.status)), status)

    problem = replace(fits[0]._linear_problem, status=fits[0].status)
    report(result.status, problem, advice, names, 2, fits[0].labels)
    return result


def _fit_all(plan: Plan, batches: Sequence[Batch]) -> list[Fit]:
    if len(batches) > 1 or any(batches[0].shapes.values()):
        pools = [batches] if plan.tuning.shared else [[batch] for batch in batches]
        return [fit for pool in pools for fit in _fit(plan, pool)]
    smoother = plan.smoother  # the basis of one curve may grow
    for errors in plan.errors.stages() if isinstance(smoother, BasisSmoother) else [plan.errors]:
        smoother, fit = grown(partial(_fit_one, plan._replace(errors=errors), batches), smoother)
    return [fit]


def _fit(plan: Plan, batches: Sequence[Batch]) -> list[Fit]:
    """The fits of batches whose values are chosen together."""
    plans = [plan.for_batch(batch) for batch in batches]
    built = [batch.build(request) for batch, (_, request) in zip(batches, plans, strict=True)]
    (_, tuning, errors, labels), (problems, layouts) = plans[0][0], zip(*built, strict=True)
    errors = map_columns(lambda _, column: tuple(batch.rows(column) for batch in batches), errors)
    solutions, fits = errors.laid_out(problems, layouts).solve(problems, tuning.current(problems[-1])), []
    for batch, solution, layout in zip(batches, solutions, layouts, strict=True):
        fits.append(
            _kind_of(solution)(**solution._asdict(), layout=layout, method=tuning.method, labels=labels)
        )
        batch.done(fits[-1])
    return fits


def _kind_of(solution: Solution) -> Callable[..., Fit]:
    if isinstance(solution.findings, QuantileFindings):
        return QuantileFit.of
    return FamilyFit if isinstance(solution.problem, LaplaceProblem) else Fit


def _fit_one(plan: Plan, batches: Sequence[Batch], smoother: Smoother) -> Fit:
    (_, tuning, errors, labels), rows = plan, batches[0].observations
    if rows is None or not isinstance(errors, Independent) or not repeats.is_repeated(rows, smoother, tuning):
        return _fit(plan._replace(smoother=smoother), batches)[0]
    problem, choice, layout, fitted = repeats.fit_at_once(rows, smoother, tuning)
    return Fit(problem=problem, choice=choice, layout=layout, method=tuning.method, labels=labels)._knowing(
        fitted
    )


def _codes(status: Array) -> np.ndarray:
    """Under a transformation, the status alone tells."""
    return np.asarray(Status.OK if is_traced(status) else everywhere(status))


def report(
    status: Array,
    problem: Problem,
    advice: Callable,
    names: Sequence | None,
    depth: int,
    labels: Labels = UNLABELLED,
) -> None:
    """Raise if no curve has a fit, with the cause of the problem's first. Or warn once for each code."""
    codes = _codes(status)
    if codes.min() >= FIRST_FAILURE:
        cause, first = Status(_codes(problem.status).flat[0]), take(problem, (0,) * problem.status.ndim)
        if cause == Status.DF_UNREACHABLE:
            raise ValueError(cause.message + " Those are {:g} and {:g}.".format(*first.df_limits()))
        raise ValueError(explain(first, cause, labels))
    for code in sorted(set(codes[codes > 0])):
        places = np.argwhere(codes == code).tolist()
        noun, which = ("curves", places[0]) if names is None else ("groups", names[places[0][0]])
        outcome = "gave NaN" if code >= FIRST_FAILURE else "need a look"
        where = f"{len(places)} of {codes.size} {noun} {outcome}, first {which!r}. " if codes.ndim else ""
        warnings.warn(where + advice(Status(code)), stacklevel=depth + 2)  # `depth` calls below the user's
