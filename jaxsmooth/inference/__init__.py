"""Uncertainty about one curve, written once against the seam."""
