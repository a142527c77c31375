"""The smoothing spline, by filters along x."""
