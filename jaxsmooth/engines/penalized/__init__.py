"""Penalised regression on a finite basis, from sums over the data."""
