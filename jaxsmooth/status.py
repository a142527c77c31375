"""Why a fit failed or deserves a second look, as a code that survives `jit` and `vmap`."""

from enum import IntEnum

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Status(IntEnum):
    """The codes in `fit.status`. From `BAD_DATA` on, the fit has failed and its results are NaN."""

    OK = 0
    BASIS_TOO_SMALL = 1
    NOT_CONVERGED = 2
    BAD_DATA = 10

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {Status.OK: "The fit succeeded."}


def flag(condition: ArrayLike, status: Status) -> Array:
    """`status` where the condition holds, and OK elsewhere."""
    return jnp.where(condition, jnp.int32(status), jnp.int32(Status.OK))
