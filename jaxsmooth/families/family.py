"""The interface of a family."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import Field, replace
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.support.checks import require_name
from jaxsmooth.support.derivatives import slopes
from jaxsmooth.support.text import as_call
from jaxsmooth.trees import declared, pytree, traced

_LINKS: dict[str, tuple] = {
    "log": (jnp.log, jnp.exp),
    "logit": (lambda mean: jnp.log(mean) - jnp.log1p(-mean), jax.nn.sigmoid),
    "identity": (lambda mean: mean, lambda eta: eta),
}


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Family(ABC):
    """The distribution of y about a linear predictor η. A subclass needs a `link` and a `log_density`.

    Each annotated attribute of a subclass is a positive parameter, which is estimated if it is None. The
    methods take arrays with an entry for each row, treat each row on its own, and are written in JAX.

    Attributes:
        link: `"log"`, `"logit"` or `"identity"`. For any other that rises, override `predictor` and `mean`.
        valid: The remedy to offer for a y that it does not admit.
    """

    link: ClassVar[str] = "log"
    valid: ClassVar[str] = "It lies outside the range of the family's mean. Correct it, or set it to NaN."
    _columns: ClassVar[tuple[str, ...]] = ("dispersion", "likelihood_ratio", "p_value")  # of a batch's table

    def __init_subclass__(cls) -> None:
        for name, annotation in inspect.get_annotations(cls).items():
            is_declared = name in vars(Family) or isinstance(vars(cls).get(name), Field)
            if not is_declared and "ClassVar" not in str(annotation):
                setattr(cls, name, traced(default=vars(cls).get(name), ndim=0))
        if cls.mean is Family.mean or cls.predictor is Family.predictor:
            require_name(cls.link, "link", _LINKS)
        pytree(cls)

    @abstractmethod
    def log_density(self, y: Array, eta: Array, weight: Array) -> Array:
        """Of y, in a row of this weight."""

    def predictor(self, mean: Array) -> Array:
        """The link."""
        return _LINKS[self.link][0](mean)

    def mean(self, eta: Array) -> Array:
        """The inverse of the link."""
        return _LINKS[self.link][1](eta)

    def information(self, eta: Array, weight: Array) -> Array | None:
        """The expected information about η, for df, errors and the dispersion. Else the observed serves."""
        return None

    def deviance(self, y: Array, eta: Array, weight: Array) -> Array:
        """Twice the log-density that the row loses beside its own best η. By default that is sought."""

        def climb(_: int, best: Array) -> Array:
            value, slope, bend = slopes(lambda eta: self.kernel(y, eta, weight), best, 2)
            trial = best + jnp.clip(slope / jnp.abs(bend), -1, 1)
            return jnp.where(self.kernel(y, trial, weight) > value, trial, best)

        own = jnp.nan_to_num(self.predictor(y), posinf=36, neginf=-36)
        start = jnp.where(self.kernel(y, own, weight) > self.kernel(y, eta, weight), own, eta)
        best = jax.lax.stop_gradient(jax.lax.fori_loop(0, 16, climb, start))
        return 2 * (self.kernel(y, best, weight) - self.kernel(y, eta, weight))

    def cdf(self, y: Array, eta: Array, weight: Array) -> Array | None:
        """The distribution function, for quantile residuals and prediction bands."""
        return None

    def spacing(self, weight: Array) -> Any:
        """The gap between the values of a discrete y, or None if it is continuous."""
        return None

    def admits(self, y: Any) -> Any:
        """Where y is valid, for NumPy and JAX arrays alike. By default, where the link takes it."""
        eta = self.predictor(jnp.asarray(y))
        return jnp.isfinite(eta) if self.spacing(jnp.ones(())) is None else ~jnp.isnan(eta)

    def kernel(self, y: Array, eta: Array, weight: Array) -> Array:
        """The log-density without any terms that are free of η, which speeds the inner iteration."""
        return self.log_density(y, eta, weight)

    def _varying(self, y: Array, eta: Array, weight: Array) -> Array:
        """The log-density, perhaps without terms that are free of both η and the parameters."""
        return self.log_density(y, eta, weight)

    def guess(self, y: Array, eta: Array, weight: Array) -> dict[str, Array]:
        """Where to start seeking each parameter, from all the rows about a flat η. The default is 1."""
        return {}

    @property
    def limits(self) -> tuple[Any, Any]:
        """The range in which its parameters are sought."""
        return 1e-30, 1e30

    @property
    def phi(self) -> Any:
        """A parameter that divides the information, and which Pearson's estimate replaces in `se`."""
        return None

    @property
    def parameters(self) -> dict[str, Any]:
        """Each one's value, by its name."""
        return {field.name: getattr(self, field.name) for field in declared(self)}

    @property
    def _open(self) -> list[str]:
        return [name for name, value in self.parameters.items() if value is None]

    def _with_logs(self, logs: Any) -> Self:
        """With the open parameters filled in, from the last axis."""
        return replace(self, **{name: jnp.exp(logs[..., j]) for j, name in enumerate(self._open)})  # type: ignore[type-var]

    def __repr__(self) -> str:
        return as_call(self)
