"""Sparse solves. They run on the host in float64, and each one checks its own answer."""
