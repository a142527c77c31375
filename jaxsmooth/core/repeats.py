"""A small fit that a loop repeats becomes one program, since calling three takes as long as their work.

Until then they stay apart, so that another criterion, say, compiles only another search.
"""

from collections import Counter
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsmooth.core.build import Request, build
from jaxsmooth.core.options import map_search
from jaxsmooth.core.read import read_fitted
from jaxsmooth.core.tuning import Tuning
from jaxsmooth.inputs.data import Data, arrange
from jaxsmooth.inputs.layout import Layout, padded_size
from jaxsmooth.inputs.observations import Observations
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.search import Choice
from jaxsmooth.search.criteria import UserCriterion
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.support.programs import CALL, PAYBACK, compiled, is_tracing
from jaxsmooth.trees import map_fields

THRESHOLD = PAYBACK  # so the one program is compiled in full where the three would have been
_MOST_ROWS = 4096
_done: Counter = Counter()


def is_repeated(rows: Observations, smoother: Smoother, tuning: Tuning) -> bool:
    """Count the call, if it is small and cheap, and say whether there have been enough like it."""
    if len(rows.x) > _MOST_ROWS or not isinstance(smoother, BasisSmoother) or is_tracing():
        return False
    leaves, structure = jax.tree.flatten((smoother, tuning, rows))
    key = structure, *((type(leaf), np.shape(leaf)) for leaf in leaves)
    if key not in _done and not _suits(rows, smoother, tuning):
        return False
    _done[key] += padded_size(len(rows.x)) + CALL
    return _done[key] > THRESHOLD


def _suits(rows: Observations, smoother: Smoother, tuning: Tuning) -> bool:
    """One curve on the host, with one penalty and a short search."""
    batched = []

    def note(_: str, array: Any, own: int) -> Any:
        batched.append(array.ndim > own)
        return array

    map_fields(note, smoother), map_search(note, smoother, tuning.search)
    on_host = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves((smoother, tuning, rows)))
    short = not smoother.value_shape and tuning.search.path_length(smoother) == 1
    usual = not tuning.shared and not isinstance(tuning.criterion, UserCriterion)
    return on_host and short and usual and not any(batched)


def fit_at_once(
    rows: Observations, smoother: Smoother, tuning: Tuning
) -> tuple[Problem, Choice, Layout, Array]:
    """Under independent errors. The last result has the fitted values, in the caller's order."""
    data, layout = arrange(rows.x, rows.y, rows.weights, smoother, ())
    problem, choice, fitted = _at_once(smoother, data._replace(noise=rows.noise), tuning)
    return problem, choice, layout, layout.restore_on_device(fitted)


@compiled()
def _at_once(smoother: Smoother, data: Data, tuning: Tuning) -> tuple[Any, ...]:
    ((problem, choice),) = tuning.choose((build(data, Request(smoother, ())),))
    return problem, choice, read_fitted(problem, choice.value)
