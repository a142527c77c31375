"""Figures, drawn with Matplotlib. Reach them through a fit's `plot` methods."""
