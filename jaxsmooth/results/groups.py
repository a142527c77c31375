"""The fits of the groups of a long table."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsmooth.errors.model import map_columns
from jaxsmooth.inputs.arrays import is_traced, namespace
from jaxsmooth.inputs.groups import Block, label_key, trimmed
from jaxsmooth.results.fit import Fit, lazy

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _of_each(name: str) -> Any:
    return property(lambda self: self._by_label(attrgetter(name)))


class GroupFits(Mapping):
    """Each group's `Fit`, by label.

    Its `fitted`, `residuals`, `leverage`, `weights` and `set_aside` follow the rows of the table. Its other
    results are those of a `Fit`, with a leading axis that follows the `labels`. `value` is the tuned λ,
    bandwidth, degree or number of bins. For anything else, pick a group.
    """

    def __init__(self, labels: list, size: int, name: str, blocks: list[Block], *fits: Fit) -> None:
        self.labels, self._size, self._name, self._blocks, self._fits = labels, size, name, blocks, fits
        places = ((m, part, slot) for part, b in enumerate(blocks) for slot, m in enumerate(b.members))
        self._places = {label_key(labels[member]): place for member, *place in places}

    def __getitem__(self, label: Any) -> Fit:
        if label not in self:
            raise KeyError(label)
        part, slot = self._places[label_key(label)]
        fit, size = self._fits[part][slot], int(np.count_nonzero(self._blocks[part].rows[slot] >= 0))
        errors = map_columns(lambda _, column: column[:size], fit.findings.errors)
        return replace(fit, layout=trimmed(fit.layout, size), findings=replace(fit.findings, errors=errors))

    def __getattr__(self, name: str) -> Any:
        if hasattr(GroupFits, name):  # its property has raised: let that error through
            return object.__getattribute__(self, name)
        remedy = f" Each group has its own: use fits[label].{name}." * hasattr(Fit, name)
        raise AttributeError(f"GroupFits has no {name!r}.{remedy}")

    def __contains__(self, label: Any) -> bool:
        return label_key(label) in self._places

    def __iter__(self) -> Iterator:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def _by_label(self, read: Callable[[Fit], Any]) -> Any:
        order = np.argsort(np.concatenate([block.members for block in self._blocks]))

        def join(*results: Array) -> Array:
            if len({result.shape[1:] for result in results}) > 1:
                raise ValueError("Its size differs between the groups. Read it from one: fits[label].")
            xp = namespace(results)
            parts = [xp.asarray(r)[: len(b.members)] for r, b in zip(results, self._blocks, strict=True)]
            return jax.device_put(xp.concatenate(parts)[order])

        return jax.tree.map(join, *map(read, self._fits))

    def _by_row(self, name: str, unlabelled: float) -> Array:
        results = [getattr(fits, name) for fits in self._fits]
        xp, source, start = namespace(results), np.full(self._size, -1), 0
        for block in self._blocks:
            used = np.flatnonzero(block.rows[: len(block.members)] >= 0)
            source[block.rows.flat[used]] = start + used
            start += block.rows.size
        flat = [xp.asarray(result).ravel() for result in results]
        return jax.device_put(xp.concatenate([*flat, xp.array([unlabelled])])[source])

    value = _of_each("choice.value")
    smoother, coef, n = map(_of_each, ("smoother", "coef", "n"))
    errors = property(lambda self: self._by_label(lambda fits: map_columns(lambda *_: None, fits.errors)))
    status, converged, at_bound = map(_of_each, ("status", "converged", "at_bound"))
    df, rss, sigma2, cv, gcv, aicc, reml = map(_of_each, ("df", "rss", "sigma2", "cv", "gcv", "aicc", "reml"))
    aic, deviance = map(_of_each, ("aic", "deviance"))
    family, dispersion = map(_of_each, ("family", "dispersion"))
    likelihood_ratio, p_value = map(_of_each, ("likelihood_ratio", "p_value"))
    cov = property(lambda self: self._with_noise(attrgetter("cov")))

    @lazy
    def fitted(self) -> Array:
        """ŷ in the table's row order. A row with no label gets NaN."""
        return self._by_row("fitted", np.nan)

    residuals = property(lambda self: self._by_row("residuals", np.nan))
    leverage = property(lambda self: self._by_row("leverage", 0.0))
    weights = property(lambda self: self._by_row("weights", 0.0))
    set_aside = property(lambda self: self._by_row("set_aside", False))

    def predict(self, x_new: ArrayLike, deriv: int = 0, **options: Any) -> Array:
        """Every group's curve or derivative at the same points, with a row for each label."""
        return self._by_label(lambda fits: fits.predict(x_new, deriv, **options))

    def se(self, x_new: ArrayLike, deriv: int = 0, **options: Any) -> Array:
        """Every group's standard error at the same points."""
        return self._with_noise(lambda fits: fits.se(x_new, deriv, **options))

    def noise(self, x_new: ArrayLike) -> Array:
        """Every group's noise s.d. at the same points."""
        return self._with_noise(lambda fits: fits.noise(x_new))

    def band(self, x_new: ArrayLike, *args: Any, **options: Any) -> tuple[Array, Array]:
        """Every group's lower and upper limits at the same points. The arguments are those of `Fit.band`."""
        return self._with_noise(lambda fits: fits.band(x_new, *args, **options))

    def draws(self, key: Array, x_new: ArrayLike, *args: Any, **options: Any) -> Array:
        """Plausible curves for every group. The arguments are those of `Fit.draws`."""
        keys = (jax.random.fold_in(key, part) for part in range(len(self._fits)))
        return self._with_noise(lambda fits: fits.draws(next(keys), x_new, *args, **options))

    def _with_noise(self, read: Callable[[Fit], Any]) -> Any:
        """Results that need σ². A block in which no group has one would raise, so it gives NaN instead."""
        usable = [fits for fits in self._fits if is_traced(fits.sigma2) or not np.isnan(fits.sigma2).all()]
        found = {id(fits): read(fits) for fits in usable or self._fits}

        def blank(fits: Fit) -> Any:
            like = found[id(usable[0])]
            return jax.tree.map(lambda a: np.full((len(fits.status), *a.shape[1:]), np.nan), like)

        return self._by_label(lambda fits: found[id(fits)] if id(fits) in found else blank(fits))

    def to_frame(self, x_new: ArrayLike, deriv: int = 0, level: float = 0.95, kind: str = "pointwise") -> Any:
        """A long pandas frame of the group, x, `estimate`, `se`, `lower` and `upper`."""
        from jaxsmooth.results.tables import curves_frame

        return curves_frame(self, self._fits[0], x_new, (deriv, level, kind), self._name, self.labels)

    def summary(self) -> Any:
        """A pandas frame of each group's `n`, `df`, `sigma`, `at_bound` and `status`.

        A family's parameters, `dispersion`, `likelihood_ratio` and `p_value` take the place of `sigma`.
        """
        from jaxsmooth.results.tables import groups_frame

        return groups_frame(self, self._name)

    def plot(
        self, ax: "Axes | None" = None, *, deriv: int = 0, level: float = 0.95, kind: str | None = "pointwise"
    ) -> "Axes":
        """Each curve over its own range. Up to ten groups also show their data and bands."""
        from jaxsmooth.results.plot.axes import Options
        from jaxsmooth.results.plot.curves import draw_several

        batches = [(fits, len(block.members)) for block, fits in zip(self._blocks, self._fits, strict=True)]
        return draw_several(
            batches, self.labels, lambda i: self[self.labels[i]], ax, Options(deriv, level, kind)
        )

    def __repr__(self) -> str:
        fits = self._fits[0]
        name, names = type(fits.problem.smoother).__name__, f" of {fits.labels}" * bool(str(fits.labels))
        return f"{name} fits{names}: {len(self):,} groups in {self._size:,} rows, smoothing {fits.method}"
