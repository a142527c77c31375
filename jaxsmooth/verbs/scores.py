"""The criteria as public functions of a prepared problem and a value of its tuned parameter."""

import math
from functools import wraps

from jax import Array

from jaxsmooth.core.read import read
from jaxsmooth.inputs.arrays import batch_shape, read_value
from jaxsmooth.seam import Scorable
from jaxsmooth.search import criteria
from jaxsmooth.search.criteria import Score
from jaxsmooth.support.checks import require_result_size, require_x64


def _public(score: Score) -> Score:
    @wraps(score)
    def checked(problem: Scorable, value: Array) -> Array:
        require_x64()
        if not isinstance(problem, Scorable):
            raise TypeError(f"`problem` must come from jaxsmooth.prepare, not be a {type(problem).__name__}.")
        value = read_value(value, problem.smoother)
        axes = value.shape[: value.ndim - len(problem.smoother.value_shape)]
        shape = batch_shape({"problem": problem.status.shape, problem.smoother.tuned: axes})
        require_result_size("Score a part of the values at a time.", scores=math.prod(shape))
        return read(score, problem, value)

    return checked


df = _public(criteria.df)
rss = _public(criteria.rss)
cv = _public(criteria.cv)
gcv = _public(criteria.gcv)
gcv_taylor = _public(criteria.gcv_taylor)
aicc = _public(criteria.aicc)
reml = _public(criteria.reml)
