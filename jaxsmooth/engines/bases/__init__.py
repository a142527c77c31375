"""Finite bases, and their sums over the data."""
