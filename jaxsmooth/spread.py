"""The problem of rows that are spread over devices: each sums its own, and only the sums travel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.devices import Split
from jaxsmooth.engines.penalized import summed
from jaxsmooth.inputs.data import screen
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.loops import map_batch
from jaxsmooth.programs import compiled
from jaxsmooth.seam import Problem, Smoother
from jaxsmooth.trees import per_row, with_axes


@compiled("shape", "split")
def build_from_rows(
    smoother: Smoother, x: Array, y: Array, weights: Array | None, shape: tuple[int, ...], split: Split
) -> tuple[Problem, Layout]:
    """The problem of a batch, for a smoother whose basis does not depend on the data."""
    ndim = len(shape)
    observed, y, weights, known, status = screen(x, y, weights, ndim)
    rows = per_row(known, x)
    # Any point within the data serves. This one takes only reductions, and is exact for a constant column.
    used = rows & jnp.any(weights > 0, axis=range(ndim)).reshape(rows.shape)
    ends = jnp.min(x, 0, where=used, initial=jnp.inf), jnp.max(x, 0, where=used, initial=-jnp.inf)
    origin = jax.lax.stop_gradient(
        jnp.nan_to_num(jnp.clip(jnp.mean(x, 0, where=used), *ends), posinf=0, neginf=0)
    )
    x = jnp.where(rows, x, origin[None])

    def one(smoother: Smoother, y: Array, weights: Array) -> Problem:
        blank = summed.blank_problem(smoother, origin)
        parts = split.collect(lambda blank, own: summed.summarize(blank, *own), blank, (x, y, weights))
        return summed.problem_of(blank, summed.combine(blank, parts))

    problem: Any = map_batch(one, ndim, smoother, y, weights)
    x, known = with_axes((x, known), ndim)
    design = dataclasses.replace(problem.design, x=x, weights=weights, streamed=False, row_split=split)
    status = jnp.broadcast_to(jnp.maximum(problem.status, status), shape)
    layout = Layout(size=y.shape[-1], known=known, observed=observed)
    return dataclasses.replace(problem, design=design, y=y, status=status), layout
