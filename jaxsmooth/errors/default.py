"""The default for a smoothing spline: independent errors, unless the data clearly show shared ones.

Whole copies of the table are divided out. Then two steps ask whether tied rows share their error, and
whether neighbours do. Each has a cheap gate, and is taken only if REML gains and `doubt` finds no reason
to think that the supposed noise is signal. The estimates are rounded, so they have no derivative.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxsmooth.core.pooling import Batches
from jaxsmooth.core.read import map_curves, read_fitted
from jaxsmooth.core.tuning import Tuning, choose
from jaxsmooth.errors import evidence
from jaxsmooth.errors.evidence import GAIN, STRETCH, Means
from jaxsmooth.errors.model import ErrorModel, Independent, Solution
from jaxsmooth.errors.neighbours import (
    NeighbourFindings,
    Neighbours,
    count_copies,
    in_rank_order,
    may_have_copies,
)
from jaxsmooth.inputs.arrays import is_opaque, is_traced, may_hold, stays_on_device
from jaxsmooth.seam import Design, Problem, block_size
from jaxsmooth.seam.problem import with_y
from jaxsmooth.seam.scoring import search_work
from jaxsmooth.seam.storage import Storage
from jaxsmooth.search import Choice, Scan
from jaxsmooth.search.base import ranked, score_all
from jaxsmooth.search.criteria import CRITERIA, reml
from jaxsmooth.search.implicit import at_minimum
from jaxsmooth.status import FIRST_FAILURE
from jaxsmooth.support.loops import block_length, only_if, sparingly
from jaxsmooth.support.numerics import ratio
from jaxsmooth.support.programs import compiled
from jaxsmooth.trees import pytree, select

_REML = CRITERIA["reml"]


@pytree
class Default(ErrorModel):
    needs_rows = ""

    def solve(self, batches: Batches, tuning: Tuning) -> list[Solution]:
        (given,) = batches
        if given.noise.known:
            return Independent().solve(batches, tuning)
        zero = np.zeros((1,) * given.status.ndim)
        model, doubt = Neighbours(zero, zero, zero.astype(int) + 1), zero.astype(int)
        if may_hold(may_have_copies, given.distinct_rows, given.n):
            model = replace(model, copies=count_copies(given))
        batch, averages = model.applied(given)
        frozen = stop_gradient(batch) if is_traced(batch) else batch
        choice = choose(frozen, tuning.search, _REML)
        fitted: Any = read_fitted(frozen, choice.value)
        if is_opaque((batch, fitted)) or _any_gate_opens(batch, fitted):
            choice, rho, tied, doubt = _decide(frozen, choice, fitted)
            model = replace(model, rho=rho, tied=tied)
            if may_hold(lambda rho, tied: rho + tied > 0, rho, tied):
                (batch, averages), fitted = model.applied(given), None
        if is_traced(batch):
            choice = _following(batch, choice)
        return [
            Solution(batch, choice, NeighbourFindings(errors=model, averages=averages, doubt=doubt), fitted)
        ]


def _any_gate_opens(batch: Problem, fitted: Any) -> bool:
    if stays_on_device(fitted):
        return bool(_opens_on_device(batch, fitted))
    design = batch.design
    x, weights, y, fitted, count, n, distinct, rounding = map(
        np.asarray,
        (
            design.x,
            design.weights,
            batch.y,
            fitted,
            design.level_count,
            design.n,
            batch.distinct_rows,
            batch.rounding,
        ),
    )
    most = count.max()
    with np.errstate(all="ignore"):
        if n.min() == most and weights[..., :most].all() and (count == n).all():  # each row is its own mean
            y, weights = y[..., :most], weights[..., :most]
            means = Means(x, y - y[..., :1], y - fitted[..., :most], weights, 1, count, 0, 0)
            return bool(evidence.may_be_correlated(np, means, rounding).any())
        means = evidence.means_of(np, *np.broadcast_arrays(x, weights, y, y - fitted))
        tied = (count < n).any() and evidence.tied_share(np, means, distinct == count).any()
        return bool(tied or evidence.may_be_correlated(np, means, rounding).any())


def _gates(curve: Problem, fitted: Array) -> tuple[Array, Means, Array]:
    """Whether either opens, the means at each x, and the share of the variance common to tied rows."""
    means = evidence.means_of(jnp, curve.design.x, curve.design.weights, curve.y, curve.y - fitted)
    tied = evidence.tied_share(jnp, means, curve.distinct_rows == means.count)
    return (tied > 0) | evidence.may_be_correlated(jnp, means, curve.rounding), means, tied


@compiled()
def _opens_on_device(batch: Problem, fitted: Array) -> Array:
    return jnp.any(map_curves(lambda *curve: _gates(*curve)[0], batch, fitted))


@compiled()
def _following(batch: Problem, choice: Choice) -> Choice:
    """The choice, with the derivative that λ has under the chosen errors."""

    def value(curve: Problem, value: Array, choice: Choice) -> Array:
        return at_minimum(curve, _REML, jnp.log(value), choice.at_bound, jnp.array(True), choice.path).value

    return choice._replace(value=map_curves(value, batch, choice.value, choice))


class _Decision(NamedTuple):
    choice: Choice
    rho: Array
    tied: Array
    doubt: Array


@compiled(work=lambda batch, *_: 2 * search_work(batch))
def _decide(batch: Problem, choice: Choice, fitted: Array) -> _Decision:
    def one(curve: Problem, choice: Choice, fitted: Array) -> _Decision:
        opens, means, tied = _gates(curve, fitted)
        unchanged = _Decision(choice, jnp.zeros(()), jnp.zeros(()), jnp.zeros((), int))
        few = block_length(256 * len(fitted))
        return sparingly(
            opens & (choice.status < FIRST_FAILURE), _weigh, unchanged, curve, means, tied, block=few
        )

    return map_curves(one, batch, choice, fitted, block=8 * block_size(batch))


def _weigh(unchanged: _Decision, curve: Problem, means: Means, tied: Array) -> _Decision:
    """The two steps. Each score is −2 log REML of the means and of the rows' scatter about them."""
    copied = (means.spare > 0) & (curve.distinct_rows == means.count)
    scatter = means.spare * (1 + jnp.log(2 * jnp.pi * evidence.within_variance(jnp, means)))
    scatter = jnp.where(means.spare > 0, scatter, 0)
    of_rows, of_means = curve.design, _design(means.x, means.weights, curve.design.storage)
    score = reml(curve, unchanged.choice.value) + of_rows.log_weights - of_means.log_weights
    score += 2 * jnp.log(of_means.mean_weight / of_rows.mean_weight)

    def step(state: tuple, for_ties: Array) -> tuple[tuple, None]:
        decision, last, score = state
        share = jnp.where(for_ties, tied, decision.tied)
        weights = means.weights / (1 + jnp.maximum(means.rows - 1, 0) * share)
        new = last._replace(weights=weights, spare=0 * last.spare, within=0 * last.within)
        opens = ~for_ties & evidence.may_be_correlated(jnp, last, curve.rounding)
        rho, promise = only_if(opens, partial(_scan_rho, curve, new), (jnp.zeros(()), jnp.zeros(())))

        def attempt() -> tuple:
            problem = in_rank_order(_problem(curve, means.x, weights, means.y), rho)
            choice = Scan().choose(problem, _REML)
            found, its_score = (
                new._replace(residuals=means.y - problem.fitted(choice.value)),
                reml(problem, choice.value) + scatter,
            )
            gain = jnp.minimum(score - its_score, jnp.where(for_ties, jnp.inf, promise))
            doubt = evidence.doubt(
                found, last.residuals, rho, gain, ~copied & (for_ties | (means.spare >= means.count))
            )
            doubt = jnp.where((gain > GAIN) & ~(copied & for_ties), doubt, 0)
            taken = _Decision(choice, rho, share, 0 * doubt), found, its_score
            doubted = decision._replace(doubt=jnp.where(doubt > 0, doubt, decision.doubt)), last, score
            return select((gain > GAIN) & (doubt == 0), taken, doubted)

        return only_if(jnp.where(for_ties, tied > 0, promise > GAIN), attempt, state), None

    return jax.lax.scan(step, (unchanged, means, score), jnp.array([True, False]))[0][0]


def _design(x: Array, weights: Array, storage: Storage) -> Design:
    """Of distinct x in order, after which the weights are 0."""
    live = weights > 0
    count = jnp.sum(live)
    design = Design.of(
        jnp, jnp.where(live, x, x[count - 1]), weights, (jnp.where(live, x, jnp.inf), count), count
    )
    return replace(design, storage=storage)


def _problem(like: Problem, x: Array, weights: Array, y: Array) -> Problem:
    design = _design(x, weights, like.design.storage)
    return replace(with_y(like.reweighted(design), y), distinct_rows=design.n, rounding=like.rounding)


def _scan_rho(curve: Problem, means: Means) -> tuple[Array, Array]:
    """ρ and about what it gains, from a coarse grid in ρ and λ on the middle of a long series."""
    size = min(len(means.x), STRETCH)
    start, count = jnp.maximum(means.count - size, 0) // 2, jnp.minimum(means.count, size)
    stretch = _problem(
        curve, *(jax.lax.dynamic_slice_in_dim(a, start, size) for a in (means.x, means.weights, means.y))
    )
    lams = jnp.exp(jnp.linspace(stretch.log_guess(0.8 * count), stretch.log_span()[1] - 3, 18))
    most = jnp.exp(-20 / count)  # the record holds at least twenty correlation lengths
    rhos = jnp.tanh(jnp.linspace(0, jnp.arctanh(most), 9))

    def profile(state: tuple) -> tuple:
        i, scores = state
        found = ranked(score_all(in_rank_order(stretch, rhos[i]), _REML, lams))
        return i + 1, scores.at[i].set(_least(jnp.arange(18.0), found)[1])

    def hopeful(state: tuple) -> Array:
        i, scores = state
        return (i < 3) | ((i < len(rhos)) & (scores[i - 1] < jnp.min(scores) + GAIN))

    scores = jax.lax.while_loop(hopeful, profile, (0, jnp.full(len(rhos), jnp.inf)))[1]
    # At a fixed smoothness, σ̂² is quadratic in ρ.
    rho, least = _least(rhos, jnp.exp((scores - scores[0]) / count))
    rho = jnp.minimum(jnp.tanh(jnp.round(50 * jnp.arctanh(rho)) / 50), most)
    return rho, -means.count * jnp.log(least) * (-count * jnp.log(least) > GAIN)


def _least(grid: Array, values: Array) -> tuple[Array, Array]:
    """The place and height of the minimum, from a parabola through the lowest three."""
    best = jnp.argmin(values)
    (a, b, c), (p, q, r) = (
        jax.lax.dynamic_slice_in_dim(v, jnp.maximum(best - 1, 0), 3) for v in (grid, values)
    )
    slope = (q - p) / (b - a)
    bend = ((r - q) / (c - b) - slope) / (c - a)
    place = jnp.where(bend > 0, jnp.clip((a + b) / 2 - ratio(slope, 2 * bend), a, c), grid[best])
    return place, p + (place - a) * (slope + bend * (place - b))
