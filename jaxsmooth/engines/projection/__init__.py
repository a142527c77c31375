"""Least-squares projections."""
