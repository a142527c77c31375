"""Fits in one pass over data that need not fit in memory."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsmooth import core
from jaxsmooth.checks import require_x64
from jaxsmooth.criteria import CRITERIA, Score
from jaxsmooth.engines.penalized import summed
from jaxsmooth.inputs.arrays import is_traced, read_smoother
from jaxsmooth.inputs.chunks import NoRows, read_chunk, repack
from jaxsmooth.inputs.labels import UNLABELLED, Labels
from jaxsmooth.inputs.reservoir import Reservoir
from jaxsmooth.inputs.settings import in_days
from jaxsmooth.options import read_options, require_one_curve
from jaxsmooth.programs import compiled
from jaxsmooth.progress import progress_bar
from jaxsmooth.reporting import require_a_fit, warn
from jaxsmooth.result import Fit
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Descent, Grid, Scan
from jaxsmooth.summary import advise
from jaxsmooth.trees import pytree, static


@pytree
class Sums:
    """All that a fit needs of some rows, in a size that does not grow with them.

    Add sums with `+` or `sum`, in any order, and pass the total to `fit_stream`. They are a pytree, and
    can be pickled. Adding them leaf by leaf is wrong, because each is centred on its own rows.
    """

    smoother: Smoother  # with its tuned value left open
    origin: Any = None  # the rest is None if there are no rows
    blank: Any = None
    moments: Any = None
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
            raise ValueError(
                f"These sums are of {self.labels} and {other.labels}. Give every part the same x."
            )
        self._check_basis()
        other._check_basis()
        moved = summed.move_origin(other.moments, other.blank, self.blank, self.origin)
        return self._with(moved, other.sample)

    def _with(self, moments: summed.Moments, sample: Any) -> "Sums":
        """These sums and more, on the same basis."""
        if self.moments is not None:
            moments, sample = _add(self.blank, self.moments, moments), sample and sample.merged(self.sample)
        return dataclasses.replace(self, moments=moments, sample=sample)

    def _check_basis(self) -> None:
        """Raise if the sums come from a machine whose factorisations chose other coordinates."""
        if not _alike(self.blank.basis, summed.blank_problem(self.smoother, self.origin).basis, 1e-9):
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
def _add(blank: summed.Blank, first: summed.Moments, second: summed.Moments) -> summed.Moments:
    return summed.combine(blank, jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second))


def stream_sums(chunks: Iterable | Sums, smoother: Smoother) -> Sums:
    """The sums of one pass over some chunks. The arguments are those of `fit_stream`."""
    require_x64()
    given, labels = smoother, None
    smoother = read_smoother(in_days(None, given)[0]).with_value(None)
    require_one_curve("A stream holds one curve", smoother, Scan())
    smoother.outline(None)  # refuses a smoother that cannot stream, before any data are read
    total = ready = Sums(smoother=smoother)

    def rows() -> Iterator[tuple]:
        nonlocal ready, labels
        for number, chunk in enumerate([chunks] if isinstance(chunks, Sums) else chunks):
            if isinstance(chunk, Sums):
                ready += chunk
                continue
            labels, checked = read_chunk(chunk, number, smoother, labels)
            if checked is not None:
                yield checked

    with progress_bar("rows") as bar:
        for x, y, weights in repack(rows()):
            if total.moments is None:
                read_smoother(in_days(labels, given)[0])  # raises if its dates do not suit x
                origin = np.clip(x.mean(axis=0), x.min(axis=0), x.max(axis=0))  # exact for a constant column
                blank = summed.blank_problem(smoother, origin)
                require_a_fit(blank.status, blank)
                total = dataclasses.replace(total, origin=origin, blank=blank, labels=labels or UNLABELLED)
            part = summed.summarize(blank, *jax.device_put((x, y, weights)))
            sample = Reservoir.of(x, y, weights) if blank.basis.variables else None
            bar.update(total.n - bar.n)  # this also waits for the last block, so few are held at once
            total = total._with(part, sample)
    return total + ready


def fit_stream(
    chunks: Iterable | Sums,
    smoother: Smoother,
    *,
    criterion: str | Score | None = None,
    search: Grid | Descent | None = None,
    df: ArrayLike | None = None,
) -> Fit:
    """Fit in one pass over chunks of rows, in memory that does not grow with their number.

    The fit keeps no rows, so `fitted`, `residuals`, `leverage`, `cv` and `matrix` raise, and its bands
    assume constant noise.

    Args:
        chunks: An iterable of `(x, y)`, `(x, y, weights)` or `Sums`, or one `Sums`.
        smoother: `Penalized`, or a `PSpline`, `Additive` or `Tensor` whose splines have `bounds`. A
            count of knots spaces them equally.
        criterion: As for `fit`, but not `"cv"`, which needs a second pass.
        search: As for `fit`.
        df: As for `fit`.
    """
    given = smoother
    smoother, tuning = read_options(in_days(None, given)[0], criterion, search, df)
    require_one_curve("A stream holds one curve", smoother, tuning.search)
    if tuning.criterion is CRITERIA["cv"]:
        raise ValueError('criterion="cv" needs the rows, which a stream does not keep. Use "gcv" or "reml".')
    sums = stream_sums(chunks, given)
    if sums.moments is None:
        raise ValueError(
            "The stream is empty: it gave no row with a known x and y and a positive weight. "
            "A generator that has been read once gives nothing more, so make a new one."
        )
    problem = summed.problem_of(sums.blank, sums.moments)
    choice = core.choose(_on_sample(problem, sums.sample), tuning.search, tuning.criterion)
    require_a_fit(choice.status, problem)
    result = Fit(
        problem=problem, choice=choice, layout=NoRows(size=2), method=tuning.method, labels=sums.labels
    )
    warn(result.status, message=partial(advise, result))
    return result


def _on_sample(problem: Problem, sample: Reservoir | None) -> Problem:
    if sample is None:
        return problem
    design = dataclasses.replace(problem.design, x=sample.x, weights=sample.weights)
    return dataclasses.replace(problem, design=design, y=sample.y)
