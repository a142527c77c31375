"""The criteria as public functions of a prepared problem and a value of its tuned parameter."""

from functools import wraps

from jax import Array

from jaxsmooth import core, criteria
from jaxsmooth.checks import require_x64
from jaxsmooth.criteria import Score
from jaxsmooth.inputs.arrays import batch_shape, read_value
from jaxsmooth.seam import Problem


def _public(score: Score) -> Score:
    @wraps(score)
    def checked(problem: Problem, value: Array) -> Array:
        require_x64()
        if not isinstance(problem, Problem):
            raise TypeError(f"`problem` must come from jaxsmooth.prepare, not be a {type(problem).__name__}.")
        value = read_value(value, problem.smoother)
        axes = value.shape[: value.ndim - len(problem.value_shape)]
        batch_shape({"problem": problem.status.shape, problem.smoother.tuned: axes})
        return core.read(score, problem, value)

    return checked


df = _public(criteria.df)
rss = _public(criteria.rss)
cv = _public(criteria.cv)
gcv = _public(criteria.gcv)
gcv_taylor = _public(criteria.gcv_taylor)
aicc = _public(criteria.aicc)
reml = _public(criteria.reml)
