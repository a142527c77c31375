"""The filters of `kalman` for AR(1) errors, whose whitened observations involve both ends of a gap.

The gaps lie in a (steps, chunks) array, and the chunks' summaries are joined as they are there.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsmooth.engines.state_space.kalman import (
    EMPTY,
    Covariance,
    Message,
    Product,
    Summary,
    filled,
    join_chunks,
)


class Gaps(NamedTuple):
    """Each row's gap from the previous one, with the term weight × (f − rho × f₀ − target)² across it."""

    width: Array
    weight: Array
    rho: Array
    target: Array


def _summarize(gaps: Gaps, q: Array) -> tuple[Summary, Product]:
    """A Kalman filter that observes z = f − ρf₀. Its update is written in minors, which cannot cancel."""

    def step(state: tuple[Summary, Product], gap: Gaps) -> tuple[tuple, None]:
        (last, determinant), (width, weight, rho, target) = state, gap
        (ff, fg, gg, det), new, seen = last.noise, Covariance().after(width, q), 1 - rho
        fz, gz = seen * ff + width * fg, seen * fg + width * gg  # covariances of the old state with z
        old_zz = seen * fz + width * gz
        zz = old_zz + new.ff
        growth = 1 + weight * zz
        shrink = 1 / growth
        minors = (
            rho**2 * (width**2 * det + ff * new.ff),
            rho * (fg * new.ff - fz * new.fg - seen * width * det),
            seen**2 * det + new.det + gg * new.ff + old_zz * new.gg - 2 * gz * new.fg,
            rho**2 * (ff * new.det + det * new.ff),
        )
        noise = zip(last.noise.after(width, q), minors, strict=True)
        z = [seen * f + width * g for f, g in zip(last.f, last.g, strict=True)]
        chunk, du, dm = last.add(weight * shrink, z, target)
        gains = weight * shrink * (zz + rho * fz), weight * shrink * (gz + new.fg)
        f = [(z + rho * (f + weight * (f * zz - fz * z))) * shrink for f, z in zip(last.f, z, strict=True)]
        g = [g - gains[1] * z for g, z in zip(last.g, z, strict=True)]
        chunk = chunk._replace(
            f=(f[0], f[1] - f[0] * du, f[2] + gains[0] * target + f[0] * dm),
            g=(g[0], g[1] - g[0] * du, g[2] + gains[1] * target + g[0] * dm),
            noise=Covariance(*((prior + weight * minor) * shrink for prior, minor in noise)),
        )
        return (chunk, determinant.times(growth)), None

    return jax.lax.scan(step, filled((EMPTY, Product()), gaps.width[0]), gaps)[0]


def _across(chunk: Summary, entering: Message) -> tuple[Summary, Array]:
    """The chunk with a message about its last state added, and that message's factor of the determinant."""
    (a, u, m, c, v), growth = entering.blur(chunk.noise)
    f, g = chunk.f, chunk.g
    chunk, du, dm = chunk.add(a, [height + u * slope for height, slope in zip(f, g, strict=True)], m)
    return chunk.add(c, (g[0], g[1] - g[0] * du, g[2] + g[0] * dm), v)[0], growth


def _sweep(gaps: Gaps, q: Array, entering: Message) -> tuple[tuple[Message, Array, Product], Message]:
    """From right to left, with each gap as a chunk of its own: the totals, and the message entering each."""

    def step(state: tuple, gap: Gaps) -> tuple[tuple, Message]:
        after, squares, determinant = state
        ff, fg, gg, det = Covariance().after(gap.width, q)
        growth = 1 + gap.weight * ff
        shrink = 1 / growth
        weight, seen = gap.weight * shrink, 1 - gap.rho
        noise = Covariance(ff * shrink, fg * shrink, gg * shrink + weight * det, det * shrink)
        summary, du, dm = EMPTY._replace(noise=noise).add(weight, (seen, gap.width, 0.0), gap.target)

        def mean(on_f: Any, on_g: Any, gain: Array) -> tuple:
            on_f, on_g = on_f - gain * seen, on_g - gain * gap.width
            return on_f, on_g - on_f * du, gain * gap.target + on_f * dm

        summary = summary._replace(f=mean(1, gap.width, weight * ff), g=mean(0, 1, weight * fg))
        summary, factor = _across(summary, after)
        return (summary.message, squares + summary.squares, determinant.times(growth).times(factor)), after

    return jax.lax.scan(step, (entering, *filled((0.0, Product()), entering.a)), gaps, reverse=True)


@jax.jit
def likelihood(gaps: Gaps, q: Array) -> tuple[Array, Array]:
    """As `kalman.likelihood`. Even one chunk is summarised, which takes fewer divisions than a sweep."""
    (message, squares, log_det), _ = join_chunks(*_summarize(gaps, q))
    return squares, log_det + jnp.log(message.a * message.c)


def from_the_right(gaps: Gaps, q: Array) -> Message:
    several = gaps.width.shape[1] > 1
    return _sweep(
        gaps, q, join_chunks(*_summarize(gaps, q))[1] if several else filled(Message(), gaps.rho[0])
    )[1]
