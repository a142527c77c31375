"""Nonparametric regression with linear smoothers, in JAX."""

import jax

jax.config.update("jax_enable_x64", True)
