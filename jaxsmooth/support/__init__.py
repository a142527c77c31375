"""Plumbing that knows nothing of smoothing."""
