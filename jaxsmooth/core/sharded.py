"""The problem of rows that are sharded over devices: each sums its own, and only the sums travel."""

import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.engines.penalized.moments import combine, problem_of, summarize
from jaxsmooth.inputs.data import screen
from jaxsmooth.inputs.layout import Layout
from jaxsmooth.inputs.observations import Observations
from jaxsmooth.seam import Problem
from jaxsmooth.seam.storage import Sharded
from jaxsmooth.smoothers.modelled import BasisSmoother
from jaxsmooth.smoothers.several import is_bare
from jaxsmooth.support.devices import Split
from jaxsmooth.support.loops import map_batch
from jaxsmooth.support.numerics import extremes
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import per_row, with_axes


@compiled("shape", "split")
def build_from_shards(
    smoother: BasisSmoother, rows: Observations, shape: tuple[int, ...], split: Split
) -> tuple[Problem, Layout]:
    """The problem of a batch, for a smoother whose basis is fixed."""
    ndim, x = len(shape), rows.x
    observed, y, weights, known, status = screen(x, rows.y, rows.weights, ndim)
    kept = per_row(known, x)
    # Any point within the data serves. This one takes only reductions, and is exact for a constant column.
    used = kept & jnp.any(weights > 0, axis=range(ndim)).reshape(kept.shape)
    middle = jnp.clip(jnp.mean(x, 0, where=used), *extremes(x, used))
    origin = stop_gradient(jnp.nan_to_num(middle, posinf=0, neginf=0))
    x = jnp.where(kept, x, origin[None])

    def one(smoother: BasisSmoother, y: Array, weights: Array) -> Problem:
        placed = smoother.fixed_model(origin)
        parts = split.collect(lambda model, own: summarize(model, *own), placed.model, (x, y, weights))
        return problem_of(placed, combine(placed.model, parts), rows.noise, is_bare(smoother))

    problem = map_batch(one, ndim, smoother, y, weights, block=math.prod(shape))
    x, known = with_axes((x, known), ndim)
    design = replace(problem.design, x=x, weights=weights, storage=Sharded(row_split=split))
    status = jnp.broadcast_to(jnp.maximum(problem.status, status), shape)
    layout = Layout(size=y.shape[-1], known=known, observed=observed)
    return replace(problem, design=design, y=y, status=status), layout
