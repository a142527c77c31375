"""Fits in one pass over data that need not fit in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxsmooth.core.build import Request
from jaxsmooth.engines.penalized.model import Model, Placed
from jaxsmooth.engines.penalized.moments import Moments, combine, move_origin, problem_of, summarize
from jaxsmooth.errors.model import ErrorModel
from jaxsmooth.errors.options import listed
from jaxsmooth.inputs.arrays import as_floats, is_traced, namespace
from jaxsmooth.inputs.chunks import NoRows, read_chunk, repack
from jaxsmooth.inputs.labels import UNLABELLED, Labels
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.reservoir import Reservoir
from jaxsmooth.results.fit import Fit
from jaxsmooth.seam import Noise, Problem, Smoother
from jaxsmooth.seam.problem import with_rows
from jaxsmooth.search import Descent, Grid
from jaxsmooth.search.criteria import CRITERIA, Score
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.smoothers.several import is_bare
from jaxsmooth.status import Status
from jaxsmooth.support.checks import require, require_x64
from jaxsmooth.support.hardware import beside
from jaxsmooth.support.programs import compiled
from jaxsmooth.support.progress import task
from jaxsmooth.trees import filled_in, pytree, static
from jaxsmooth.verbs.pipeline import Batch, Plan, read_plan, run


@pytree
class Sums:
    """All that a fit needs of some rows, in a size that does not grow with them.

    Add sums with `+` or `sum`, in any order, and pass the total to `fit_stream`. They are a pytree, and
    can be pickled. Adding them leaf by leaf is wrong, because each is centred on its own rows.
    """

    smoother: Smoother  # with its tuned value left open
    origin: np.ndarray = filled_in()  # the rest is None until there are rows
    placed: Placed = filled_in()
    moments: Moments = filled_in()
    sample: Reservoir | None = None  # for a spline: rows on which to check that its basis is fine enough
    labels: Labels = static(default=UNLABELLED)

    @property
    def n(self) -> int:
        """The number of rows with positive weight."""
        return 0 if self.moments is None else int(self.moments.tallies.n)

    def __add__(self, other: "Sums") -> "Sums":
        if not isinstance(other, Sums):
            return NotImplemented
        if not _alike(self.smoother, other.smoother):
            raise ValueError(
                f"These sums come from different smoothers, {self.smoother!r} and {other.smoother!r}. "
                "Give every part the same one."
            )
        if self.moments is None or other.moments is None:
            return other if self.moments is None else self
        if not self.labels.agree(other.labels):
            raise ValueError(f"These sums are of {self.labels} and {other.labels}. Give every part one x.")
        self._check_basis()
        other._check_basis()
        moved = move_origin(
            beside(other.moments, self.moments), other.placed.model, self.placed.model, self.origin
        )
        return self._with(moved, other.sample)

    def _with(self, moments: Moments, sample: Any) -> "Sums":
        """These sums and more, on the same basis."""
        if self.moments is not None:
            moments = _add(self.placed.model, self.moments, moments)
            sample = sample and sample.merged(self.sample)
        return replace(self, moments=moments, sample=sample)

    def _check_basis(self) -> None:
        """Raise if the sums come from a machine whose factorisations chose other coordinates."""
        if not _alike(self.placed.model.basis, _place(self.smoother, self.origin).model.basis, 1e-9):
            raise ValueError(
                "These sums were made with other linear algebra, which chose other coordinates for the "
                "basis. Use the same version of JAX and the same kind of device for every part."
            )

    def __radd__(self, other: Any) -> "Sums":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # `sum` starts from 0

    def __repr__(self) -> str:
        return f"Sums of {self.n:,} rows for {self.smoother!r}"


def _alike(first: Any, second: Any, tolerance: float = 0) -> bool:
    def close(one: Any, other: Any) -> bool:
        if np.shape(one) != np.shape(other):
            return False
        gap = np.max(np.abs(np.asarray(one, float) - np.asarray(other, float)), initial=0)
        return gap <= tolerance * np.max(np.abs(one), initial=0)

    flat: Any = jax.tree.flatten(first), jax.tree.flatten(second)
    (ours, structure), (theirs, other_structure) = flat
    return structure == other_structure and (is_traced((first, second)) or all(map(close, ours, theirs)))


@compiled()
def _place(smoother: BasisSmoother, origin: np.ndarray) -> Placed:
    return smoother.with_fixed_basis().fixed_model(stop_gradient(jnp.asarray(origin)))


@compiled()
def _add(model: Model, first: Moments, second: Moments) -> Moments:
    return combine(model, jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second))


def _read_plan(smoother: Smoother, **options: Any) -> Plan:
    """It refuses what a stream cannot do, before any data are read."""
    require_x64()
    for errors in listed(options.get("errors")):
        if reason := getattr(errors, "needs_rows", ""):
            raise ValueError(f"A stream keeps only sums, but {errors!r} {reason}. Use jaxsmooth.fit.")
    plan = read_plan(None, smoother, **options)
    plan.require_one_curve("A stream holds one curve")
    if not isinstance(plan.smoother, BasisSmoother):
        raise TypeError(
            f"{type(smoother).__name__} needs all the rows at once, since no sums of a fixed size define it. "
            "Use PSpline, Additive or Tensor with `bounds`, or Penalized."
        )
    plan.smoother.with_fixed_basis()
    if plan.tuning.criterion is CRITERIA["cv"]:
        raise ValueError('criterion="cv" needs the rows, which a stream does not keep. Use "gcv" or "reml".')
    return plan


def stream_sums(chunks: Iterable | Sums, smoother: Smoother) -> Sums:
    """The sums of one pass over some chunks. The arguments are those of `fit_stream`."""
    given, smoother = smoother, _read_plan(smoother).smoother
    labels: Any = None  # those of the first chunk
    first: Any = None  # a scalar on its device
    total = ready = Sums(smoother=smoother)

    def rows() -> Iterator[tuple]:
        nonlocal ready, labels, first
        for number, chunk in enumerate([chunks] if isinstance(chunks, Sums) else chunks):
            if isinstance(chunk, Sums):
                ready += chunk
                continue
            labels, checked = read_chunk(chunk, number, smoother, labels)
            first = beside(0, list(chunk)) if first is None else first
            if checked is not None:
                yield checked

    with task("summing", "rows") as job:
        for x, y, weights in repack(rows()):
            if total.moments is None:
                read_plan(labels, given)  # raises if its dates do not suit x
                origin = np.clip(x.mean(axis=0), x.min(axis=0), x.max(axis=0))  # exact for a constant column
                total = replace(total, origin=origin, placed=_place(smoother, origin), labels=labels)
                if status := Status(int(total.placed.status)):
                    raise ValueError(status.message)
            part = summarize(total.placed.model, *beside((x, y, weights), first))
            sample = Reservoir.of(x, y, weights) if total.placed.model.basis.variables else None
            job.done = total.n  # this also waits for the last block, so few are held at once
            total = total._with(part, sample)
    return total + ready


def fit_stream(
    chunks: Iterable | Sums,
    smoother: Smoother,
    *,
    sigma: ArrayLike | None = None,
    errors: ErrorModel | None = None,
    criterion: str | Score | None = None,
    search: Grid | Descent | None = None,
    df: ArrayLike | None = None,
) -> Fit:
    """Fit in one pass over chunks of rows, in memory that does not grow with their number.

    The fit keeps no rows, so `fitted`, `residuals`, `leverage`, `cv` and `matrix` raise, and its bands
    assume constant noise.

    Args:
        chunks: An iterable of `(x, y)`, `(x, y, weights)` or `Sums`, or one `Sums`.
        smoother: `Penalized`, or a `PSpline`, `AdaptiveSpline`, `Additive` or `Tensor` whose splines have
            `bounds`. A count of knots spaces them equally.
        sigma: The known s.d. of an error at weight 1. If each row has its own, give the weights 1/s.d.²,
            and `sigma=1`.
        errors: `AR1` and `Robust` both raise, since they need the rows.
        criterion: As for `fit`, but not `"cv"`, which needs a second pass.
        search: As for `fit`.
        df: As for `fit`.
    """
    plan = _read_plan(smoother, errors=errors, search=search, criterion=criterion, df=df)
    scale = None if sigma is None else _read_scale(sigma)
    sums = stream_sums(chunks, smoother)
    if sums.moments is None:
        raise ValueError(
            "The stream is empty: it gave no row with a known x and y and a positive weight. "
            "A generator that has been read once gives nothing more, so make a new one."
        )

    def build(request: Request) -> tuple[Problem, Layout]:
        moments = sums.moments if scale is None else sums.moments.scaled(scale)
        problem = problem_of(sums.placed, moments, Noise(known=scale is not None), is_bare(smoother))
        if sums.sample is not None:  # the basis is checked on it
            _, x, y, weights = sums.sample
            problem = with_rows(problem, x, weights if scale is None else scale * weights, y)
        return problem, NoRows(size=0)

    def without_sample(fit: Fit) -> Fit:
        none = np.zeros(0)
        return replace(fit, problem=with_rows(fit.problem, np.zeros((0, *sums.origin.shape)), none, none))

    plan = plan._replace(smoother=sums.placed.smoother, labels=sums.labels)
    return run(plan, [Batch({}, build)], without_sample)


def _read_scale(sigma: ArrayLike) -> Any:
    """What a known s.d. multiplies the weights by."""
    sd = as_floats(sigma, "sigma")
    if sd.ndim:
        raise ValueError("A stream's `sigma` is one number. Give each row the weight 1/s.d.², and sigma=1.")
    require((sd > 0) & (sd < np.inf), sd, "sigma", "An s.d. must be finite and above 0.")
    return namespace(sd).where(sd > 0, sd, np.nan) ** -2
