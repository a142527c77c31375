"""Responses that are not Gaussian: the interface, the families, and the Laplace problem."""
