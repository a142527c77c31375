"""Additive models, and their terms."""
