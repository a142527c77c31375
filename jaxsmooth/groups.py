"""A fit for each group of a long table."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth import core
from jaxsmooth.criteria import Score
from jaxsmooth.fitting import DEFAULT
from jaxsmooth.inputs import arrays
from jaxsmooth.inputs.alignment import require_aligned
from jaxsmooth.inputs.frames import name_of, read_labelled
from jaxsmooth.inputs.groups import Batch, arrange_batch, batches, label_key, read_labels, trimmed
from jaxsmooth.inputs.observations import check_rows, read_table
from jaxsmooth.inputs.settings import in_days
from jaxsmooth.options import check_batch, read_options, require_one_curve
from jaxsmooth.pooling import choose_shared
from jaxsmooth.progress import progress_bar
from jaxsmooth.reporting import require_a_fit, warn
from jaxsmooth.result import Fit, lazy
from jaxsmooth.seam import Smoother
from jaxsmooth.search import Descent, Grid
from jaxsmooth.status import FIRST_FAILURE, Status
from jaxsmooth.summary import advise
from jaxsmooth.trees import with_axes


class GroupFits(Mapping):
    """Each group's `Fit`, by label. Its own arrays follow the rows of the table, or the `labels`."""

    def __init__(self, labels: list, size: int, parts: list[tuple[Batch, Fit]], name: str) -> None:
        self.labels, self._size, self._parts, self._name = labels, size, parts, name
        self._places = {
            label_key(labels[member]): (part, slot)
            for part, (batch, _) in enumerate(parts)
            for slot, member in enumerate(batch.members)
        }

    def __getitem__(self, label: Any) -> Fit:
        if label not in self:
            raise KeyError(label)
        part, slot = self._places[label_key(label)]
        batch, fits = self._parts[part]
        fit, size = fits[slot], int(np.count_nonzero(batch.rows[slot] >= 0))
        return dataclasses.replace(fit, layout=trimmed(fit.layout, size))

    def __contains__(self, label: Any) -> bool:
        return label_key(label) in self._places

    def __iter__(self) -> Iterator:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def _by_label(self, read: Callable[[Fit], Any]) -> Array:
        results = [read(fits) for _, fits in self._parts]
        xp = arrays.namespace(results)
        parts = [
            xp.asarray(r)[: len(batch.members)] for r, (batch, _) in zip(results, self._parts, strict=True)
        ]
        order = np.argsort(np.concatenate([batch.members for batch, _ in self._parts]))
        return jax.device_put(xp.concatenate(parts)[order])

    def _by_row(self, read: Callable[[Fit], Any], unlabelled: float = np.nan) -> Array:
        results = [read(fits) for _, fits in self._parts]
        xp, source, start = arrays.namespace(results), np.full(self._size, -1), 0
        for batch, _ in self._parts:
            used = np.flatnonzero(batch.rows[: len(batch.members)] >= 0)
            source[batch.rows.flat[used]] = start + used
            start += batch.rows.size
        flat = [xp.asarray(result).ravel() for result in results]
        return jax.device_put(xp.concatenate([*flat, xp.array([unlabelled])])[source])

    @lazy
    def fitted(self) -> Array:
        """ŷ in the table's row order. A row with no label gets NaN."""
        return self._by_row(lambda fits: fits.fitted)

    @lazy
    def residuals(self) -> Array:
        """y − ŷ in the table's row order."""
        return self._by_row(lambda fits: fits.residuals)

    @lazy
    def leverage(self) -> Array:
        """The diagonal of each group's L, in the table's row order."""
        return self._by_row(lambda fits: fits.leverage, 0.0)

    @property
    def value(self) -> Array:
        """Each group's λ, bandwidth, degree or number of bins."""
        return self._by_label(lambda fits: fits.choice.value)

    @property
    def n(self) -> Array:
        return self._by_label(lambda fits: fits.n)

    @property
    def df(self) -> Array:
        return self._by_label(lambda fits: fits.df)

    @property
    def sigma2(self) -> Array:
        return self._by_label(lambda fits: fits.sigma2)

    @property
    def status(self) -> Array:
        return self._by_label(lambda fits: fits.status)

    @property
    def at_bound(self) -> Array:
        return self._by_label(lambda fits: fits.at_bound)

    def predict(self, x_new: ArrayLike, deriv: int = 0) -> Array:
        """Every group's curve or derivative at the same points, with a row for each label."""
        return self._by_label(lambda fits: fits.predict(x_new, deriv))

    def se(self, x_new: ArrayLike, deriv: int = 0) -> Array:
        """Every group's standard error at the same points."""
        return self._with_noise(lambda fits: [fits.se(x_new, deriv)], x_new, 1)[0]

    def band(self, x_new: ArrayLike, deriv: int = 0, level: float = 0.95, kind: str = "pointwise") -> tuple:
        """Every group's lower and upper limits at the same points, as for `Fit.band`."""
        return tuple(self._with_noise(lambda fits: fits.band(x_new, deriv, level, kind), x_new, 2))

    def _with_noise(self, read: Callable[[Fit], Any], x_new: ArrayLike, count: int) -> Array:
        """Results that need σ², along the first axis. They are NaN for a group that has none."""

        def stacked(fits: Fit) -> Any:
            hopeless = not arrays.is_traced(fits.sigma2) and np.isnan(fits.sigma2).all()
            found = [np.nan * fits.predict(x_new)] * count if hopeless else read(fits)
            return arrays.namespace(found).stack(found, axis=1)

        return self._by_label(stacked).swapaxes(0, 1)

    def to_frame(self, x_new: ArrayLike, deriv: int = 0, level: float = 0.95, kind: str = "pointwise") -> Any:
        """A long pandas frame of the group, x, `estimate`, `se`, `lower` and `upper`."""
        from jaxsmooth.tables import curves_frame

        return curves_frame(self, self._parts[0][1], x_new, (deriv, level, kind), self._name, self.labels)

    def summary(self) -> Any:
        """A pandas frame of each group's `n`, `df`, `sigma`, `at_bound` and `status`."""
        from jaxsmooth.tables import groups_frame

        return groups_frame(self, self._name)

    def plot(
        self, ax: Any = None, *, deriv: int = 0, level: float = 0.95, kind: str | None = "pointwise"
    ) -> Any:
        """Each curve over its own range. Up to ten groups also show their data and bands."""
        from jaxsmooth.plot.curves import draw_several

        batches = [(fits, len(batch.members)) for batch, fits in self._parts]
        return draw_several(batches, self.labels, lambda i: self[self.labels[i]], ax, deriv, level, kind)

    def __repr__(self) -> str:
        fits = self._parts[0][1]
        name = type(fits.problem.smoother).__name__
        names = f" of {fits.labels}" * bool(str(fits.labels))
        return f"{name} fits{names}: {len(self):,} groups in {self._size:,} rows, smoothing {fits.method}"


def fit_groups(
    x: ArrayLike,
    y: ArrayLike,
    groups: Any,
    smoother: Smoother = DEFAULT,
    *,
    weights: ArrayLike | None = None,
    criterion: str | Score | None = None,
    search: Grid | Descent | None = None,
    df: ArrayLike | None = None,
    shared: bool = False,
) -> GroupFits:
    """Fit each group of a long table, whose rows may come in any order.

    `groups` has a label for each row, and a row whose label is missing is left out. The other arguments
    are those of `fit`. A group with too little data gets NaN and a warning.
    """
    require_aligned(x=x, y=y, groups=groups, weights=weights)
    names, x, y, (weights,) = read_labelled(x, y, smoother, weights=weights)
    smoother, search, _ = in_days(names, smoother, search)
    smoother, tuning = read_options(smoother, criterion, search, df, shared)
    require_one_curve("The groups take the same settings", smoother, tuning.search)
    x, y, weights = read_table(x, y, weights, smoother)
    check_rows(x, y, weights)
    labels, codes = read_labels(groups, len(x))
    check_batch((len(labels),), smoother, tuning)

    blank, planned = with_axes((smoother.with_value(None), tuning.search), 1)
    cut, layouts, results = list(batches(codes, whole=shared)), [], []
    with progress_bar("groups", len(labels)) as bar:
        for batch in cut:
            data, layout = arrange_batch(batch, x, y, weights, smoother.sorts, smoother.by_column)
            problem = core.build(blank, data, batch.rows.shape[:1], False, not tuning.criterion.reads_rows)
            choice = None if shared else core.choose(problem, planned, tuning.criterion)
            layouts.append(layout)
            results.append((problem, jax.block_until_ready(choice)))
            bar.update(len(batch.members))
        if shared:
            results = choose_shared([problem for problem, _ in results], tuning.search, tuning.criterion)
    parts = [
        (batch, Fit(problem=problem, choice=choice, layout=layout, method=tuning.method, labels=names))
        for batch, layout, (problem, choice) in zip(cut, layouts, results, strict=True)
    ]
    fits = GroupFits(labels, len(x), parts, name_of(groups) or "group")
    if not arrays.is_traced(fits.status) and np.min(fits.status) >= FIRST_FAILURE:
        require_a_fit(fits[labels[0]].status, fits[labels[0]].problem)

    def advice(status: Status) -> str:
        return advise(next(batch for _, batch in parts if status in np.asarray(batch.status)), status)

    warn(fits.status, labels, advice)
    return fits
