"""Kernel-weighted least squares."""
