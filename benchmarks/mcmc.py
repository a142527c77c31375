"""Effective draws of log λ a second, beside NumPyro's NUTS on the same model. It needs ArviZ."""

import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxsmooth as js

DRAWS = 1000


def ours(x, y):
    return lambda key: jnp.log(js.sample(key, x, y, js.PSpline(), draws=DRAWS).lam)


def nuts(x, y):
    """The same basis, penalty and priors, in the diagonal coordinates that suit NUTS best."""
    import numpyro
    from numpyro import distributions as dist
    from numpyro.infer import MCMC, NUTS

    problem = js.prepare(x, y, js.PSpline())
    columns = problem.basis.rows(jnp.asarray(x), 0) @ problem.spectrum.directions
    strength = problem.spectrum.eigenvalues[2:]

    def model():
        def flat(name, *shape):
            return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))

        t, log_sigma, line = flat("t"), flat("log_sigma"), flat("line", 2)
        lam, sigma = jnp.exp(t), jnp.exp(log_sigma)
        numpyro.factor("uniform df", jnp.log(jnp.sum(strength * lam / (strength + lam) ** 2)))
        wiggles = numpyro.sample("wiggles", dist.Normal(0, sigma / jnp.sqrt(lam)).expand([len(strength)]))
        numpyro.sample("y", dist.Normal(columns @ jnp.concatenate([line, wiggles]), sigma), obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=DRAWS, num_samples=DRAWS, progress_bar=False)

    def chain(key):
        mcmc.run(key)
        return mcmc.get_samples()["t"]

    return jax.jit(lambda key: jax.lax.map(chain, jax.random.split(key, 4)))


def run(peers: bool) -> None:
    print(f"\nMCMC for PSpline() on the motorcycle data, 4 chains × {DRAWS:,} draws")
    if not importlib.util.find_spec("arviz"):
        print("  skipped: needs arviz")
        return
    import arviz

    tools = {"jaxsmooth": ours} | (
        {"NumPyro NUTS": nuts} if peers and importlib.util.find_spec("numpyro") else {}
    )
    for name, make in tools.items():
        sampler, times = make(*js.datasets.mcycle()), []
        for seed in range(4):
            start = time.perf_counter()
            draws = np.asarray(sampler(jax.random.key(seed)))
            times.append(time.perf_counter() - start)
        seconds = np.median(times[1:])
        print(
            f"  {name:<14}{seconds * 1e3:>9,.1f} ms, first call {times[0]:.1f} s, "
            f"{arviz.ess(draws) / seconds:>9,.0f} effective draws/s, "
            f"log λ = {draws.mean():.3f} ± {draws.std():.3f}"
        )
