"""Markov transition kernels: one file for each algorithm."""
